// The findings of a scan and the records of an extraction.
import { request } from "./api.js";
import { citationButton, list } from "./citations.js";
import { download, el } from "./dom.js";
import { t } from "./language.js";
import { cautions, citationsOf, coverageNote, unreadNotes, valueText } from "./wording.js";

export function findingItem({ check, score, citation }, open) {
  const heading = el("h3", {}, [check, el("small", {}, [t("Score {score}", { score: score.toFixed(2) })])]);
  return el("li", { className: "finding" }, [heading, citationButton(citation, open)]);
}

export function recordTable(conversation, turn, record, open) {
  const rows = Object.entries(record.fields).map(([name, field]) => {
    const input = el("textarea", { value: valueText(field.value), rows: 1, ariaLabel: name, placeholder: t("Not found"), dir: "auto" });
    const remarks = el("small");
    const showRemarks = () => {
      const doubts = field.doubts.join(" ");
      remarks.textContent = field.corrected ? t("Corrected by you") : doubts;
      remarks.className = field.corrected ? "" : "caution";
    };
    input.oninput = () => {
      if (!field.corrected) field.extracted = field.value;
      field.corrected = input.value !== valueText(field.extracted);
      field.value = field.corrected ? parsed(input.value.trim(), turn.options.schema.properties[name]) : field.extracted;
      showRemarks();
      conversation.change({ turns: [turn] });
    };
    showRemarks();
    const source = list(t("Citations"), citationsOf(field).map((citation) => citationButton(citation, open)));
    return el("tr", {}, [el("th", { scope: "row" }, [name]), el("td", {}, [input, remarks]), el("td", {}, [source])]);
  });
  const notes = unreadNotes(record.coverage.unread).map((note) => el("p", { className: "caution" }, [note]));
  const caption = el("caption", {}, [record.file, el("small", {}, [record.coverage.passages && coverageNote(record.coverage)])]);
  return el("li", { className: "record" }, [el("table", {}, [caption, el("tbody", {}, rows)]), ...notes]);
}

// What was typed, as the field's type if it plainly is one, and otherwise as it stands.
function parsed(text, { type }) {
  const types = [type].flat();
  if (!text) return null;
  const numeric = types.includes("number") || types.includes("integer");
  if (numeric && /^-?(\d{1,3}(,\d{3}){1,4}|\d{1,15})(\.\d+)?$/.test(text)) return Number(text.replaceAll(",", ""));
  if (types.includes("array")) return text.split(/\s*[;；\n]\s*/);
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
