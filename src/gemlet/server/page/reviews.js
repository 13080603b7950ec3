// The dialogs that start a scan or an extraction.
import { ask, labelled } from "./dialogs.js";
import { button, el } from "./dom.js";
import { review } from "./exchange.js";
import { language, t } from "./language.js";

const CHECKLISTS = { "contract-risk-en": t("Contract risks, in English"), "contract-risk-zh": t("Contract risks, in Chinese") };
const KINDS = [
  [t("Text"), { type: "string" }],
  [t("Number"), { type: "number" }],
  [t("Date"), { type: "string", format: "date" }],
  [t("Yes or no"), { type: "boolean" }],
  [t("List"), { type: "array", items: { type: "string" } }],
  [t("Exact words"), { type: "string", "x-verbatim": true }],
];

// A dialog opens as it was last used in the conversation.
const lastOptions = (conversation, kind) => conversation.turns.findLast((turn) => turn.kind === kind)?.options;

function fileButton(label, accept, take) {
  const picker = el("input", { type: "file", accept });
  picker.onchange = async () => take(await picker.files[0].text(), picker.files[0].name);
  return button(label, () => {
    picker.value = "";
    picker.click();
  });
}

export async function startScan(conversation) {
  const last = lastOptions(conversation, "scan") ?? { checklist: language === "en" ? "contract-risk-en" : "contract-risk-zh" };
  const choices = Object.entries({ ...CHECKLISTS, "": t("My own checks") });
  const choice = el("select", {}, choices.map(([value, label]) => el("option", { value }, [label])));
  const checks = el("textarea", { rows: 6, value: last.checks ?? "", placeholder: t("A clause that renews the contract automatically") });
  let filename = last.filename;
  const load = fileButton(t("Load a checklist…"), ".txt,.md,.json,.toml,.csv,.tsv", (text, name) => {
    checks.value = text;
    filename = name;
  });
  checks.oninput = () => checks.value || (filename = undefined);
  const own = el("div", { className: "group" }, [labelled(t("What to look for, one check on each line"), checks), load]);
  choice.onchange = () => {
    own.hidden = Boolean(choice.value);
    checks.required = !choice.value;
  };
  choice.value = last.checklist ?? "";
  choice.onchange();
  const question = { title: t("Scan the documents"), note: t("Every passage is read, and those that meet a check are listed.") };
  if (!(await ask({ ...question, fields: [labelled(t("Checklist"), choice), own], actions: { start: t("Start") } }))) return;
  const options = choice.value ? { checklist: choice.value } : { checks: checks.value, filename };
  review(conversation, "scan", t("Scan: {what}", { what: choice.selectedOptions[0].text }), options);
}

export async function startExtraction(conversation) {
  const rows = el("ul", { className: "fields" });
  const problem = el("p", { className: "problem", role: "alert" });
  const readers = new WeakMap(); // for each row, a function that gives its name and its schema
  let rest = {}; // of a loaded schema, such as its $defs

  function addRow(name = "", schema = KINDS[0][1]) {
    const known = KINDS.some(([, one]) => JSON.stringify(one) === JSON.stringify(schema));
    const kinds = known ? KINDS : [[t("As in the schema"), schema], ...KINDS];
    const input = el("input", { value: name, ariaLabel: t("Field"), placeholder: t("Payment deadline in days") });
    const kind = el("select", { ariaLabel: t("Type") }, kinds.map(([label]) => el("option", {}, [label])));
    kind.selectedIndex = kinds.findIndex(([, one]) => JSON.stringify(one) === JSON.stringify(schema));
    const row = el("li", {}, [input, kind, button("×", () => row.remove(), { className: "quiet", ariaLabel: t("Remove this field") })]);
    readers.set(row, () => [input.value.trim(), kinds[kind.selectedIndex][1]]);
    rows.append(row);
    return input;
  }

  function fill({ properties, required, ...others }) {
    const fields = Object.entries(properties);
    rest = others;
    rows.replaceChildren();
    for (const field of fields) addRow(...field);
  }

  const load = fileButton(t("Load a JSON Schema…"), ".json", (text, name) => {
    try {
      fill(JSON.parse(text));
      problem.textContent = "";
    } catch {
      problem.textContent = t("{name} is not a JSON Schema with properties.", { name });
    }
  });
  const last = lastOptions(conversation, "extract");
  fill(last?.schema ?? { properties: { "": KINDS[0][1] } });
  const several = Boolean(conversation.library) || conversation.documents.length > 1;
  const together = el("input", { type: "checkbox", checked: several && last?.together });
  const option = several && el("label", { className: "option" }, [together, t("Make one record of all, as for a contract and its amendments")]);
  const fields = [rows, el("div", { className: "row" }, [button(t("Add a field"), () => addRow().focus()), load]), option, problem];
  const question = { title: t("Extract fields"), note: t("Each document gives one record, with a quote for each value.") };
  while (await ask({ ...question, fields, actions: { start: t("Start") } })) {
    const named = [...rows.children].map((row) => readers.get(row)()).filter(([name]) => name);
    const names = [...new Set(named.map(([name]) => name))];
    problem.textContent = t("Name at least one field, and each only once.");
    if (!named.length || names.length < named.length) continue;
    const schema = { type: "object", ...rest, properties: Object.fromEntries(named) };
    return review(conversation, "extract", t("Extract: {what}", { what: names.join(", ") }), { schema, together: together.checked });
  }
}
