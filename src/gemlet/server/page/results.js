// The findings of a scan and the records of an extraction.
import { request } from "./api.js";
import { citationButton, list } from "./citations.js";
import { download, el, fold } from "./dom.js";
import { fromServer, t } from "./language.js";
import { cautions, citationsOf, coverageNote, filesOf, oneLine, unreadNotes, valueText } from "./wording.js";

const MOST_QUOTES = 3; // more are folded, or a long list's quotes would push its value out of sight

// An item of a list has a line of its own, since it may hold any punctuation.
const editable = (value) => (Array.isArray(value) ? value.map((item) => oneLine(valueText(item))).join("\n") : valueText(value));

export function findingItem({ check, score, citation }, open) {
  const heading = el("h3", {}, [check, el("small", {}, [t("Score {score}", { score: score.toFixed(2) })])]);
  return el("li", { className: "finding" }, [heading, citationButton(citation, open)]);
}

export function recordTable(conversation, turn, record, open) {
  const rows = Object.entries(record.fields).map(([name, field]) => {
    const input = el("textarea", { value: editable(field.value), rows: 1, ariaLabel: name, placeholder: t("Not found"), dir: "auto" });
    const remarks = el("small");
    const showRemarks = () => {
      const doubts = field.doubts.map(fromServer).join(" ");
      remarks.textContent = field.corrected ? t("Corrected by you") : doubts;
      remarks.className = field.corrected ? "" : "caution";
    };
    input.oninput = () => {
      if (!field.corrected) field.extracted = field.value;
      field.corrected = input.value !== editable(field.extracted);
      field.value = field.corrected ? parsed(input.value.trim(), turn.options.schema.properties[name]) : field.extracted;
      showRemarks();
      conversation.change({ turns: [turn] });
    };
    showRemarks();
    const quotes = citationsOf(field).map((citation) => citationButton(citation, open));
    let source = list(t("Citations"), quotes);
    if (quotes.length > MOST_QUOTES) source = fold(t("{count} quotes", { count: quotes.length }), [source]);
    return el("tr", {}, [el("th", { scope: "row" }, [name]), el("td", {}, [input, remarks]), el("td", {}, [source])]);
  });
  const notes = unreadNotes(record.coverage.unread).map((note) => el("p", { className: "caution" }, [note]));
  const caption = el("caption", {}, [filesOf(record), el("small", {}, [record.coverage.passages && coverageNote(record.coverage)])]);
  return el("li", { className: "record" }, [el("table", {}, [caption, el("tbody", {}, rows)]), ...notes]);
}

// What was typed, as the field's type if it plainly is one, and otherwise as it stands.
function parsed(text, { type, items = {} }) {
  const types = [type].flat();
  if (!text) return null;
  const numeric = types.includes("number") || types.includes("integer");
  if (numeric && /^-?(\d{1,3}(,\d{3}){1,4}|\d{1,15})(\.\d+)?$/.test(text)) return Number(text.replaceAll(",", ""));
  if (types.includes("array")) return text.split(/\s*\n\s*/).map((line) => parsed(line, items));
  if (types.includes("boolean") && /^(true|false)$/.test(text)) return text === "true";
  return text;
}

export async function downloadSheet(conversation, turn) {
  const { records, findings = [], scan, options } = turn;
  const body = records ? { records, schema: options.schema } : { findings, unmet: scan?.unmet, checks: scan?.checks };
  body.notes = cautions(turn);
  try {
    const sheet = await (await request("documents/sheet", { body })).blob();
    download(sheet, `${records ? t("records") : t("findings")}.xlsx`);
  } catch (error) {
    conversation.report(error.message);
  }
}
