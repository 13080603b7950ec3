// A conversation as Markdown. No text in it can become HTML, or an image that a viewer would fetch.
import { download } from "./dom.js";
import { fromServer, t } from "./language.js";
import { answerOf, cautions, citationsOf, coverageNote, filesOf, oneLine, place, quoteWithPlace, supportNote, unreadNotes, valueText } from "./wording.js";

const literal = (text) => text.replace(/[\\`*_[\]<>#|~&]/g, "\\$&");

// A reply is Markdown already. Only a fence at the margin is sure to be code to every viewer, so only that is left as it is.
function defused(text) {
  let fence = "";
  const lines = text.split(/\r\n?|\n/).map((line) => {
    const [, margin, marks, rest] = /^( {0,3})(`{3,}|~{3,})(.*)$/.exec(line) ?? [];
    if (fence) {
      if (marks?.startsWith(fence) && !rest.trim()) fence = "";
      return line;
    }
    if (!marks || rest.includes("`")) return line.replaceAll("<", "&lt;").replaceAll("![", "!&#91;");
    fence = marks;
    return line.slice(margin.length);
  });
  return [...lines, fence].join("\n").trim();
}

const quoted = (citation) => `> ${literal(oneLine(citation.quote))}\n>\n> — ${literal(place(citation))}`;

function table(record) {
  const rows = Object.entries(record.fields).map(([name, field]) => [
    name,
    valueText(field.value) + (field.corrected ? [t("Corrected by you")] : field.doubts.map(fromServer)).map((remark) => ` (${remark})`).join(""),
    citationsOf(field).map(quoteWithPlace).join(" "),
  ]);
  const lines = [[t("Field"), t("Value"), t("Source")], ["-", "-", "-"], ...rows];
  return `### ${literal(filesOf(record))}\n\n${lines.map((cells) => `| ${cells.map((cell) => literal(oneLine(cell))).join(" | ")} |`).join("\n")}`;
}

function blocks(turn) {
  const { result, scan } = turn;
  return [
    `## ${t("You")}`,
    ...(turn.images ?? []).map(({ name }) => literal(`[${name}]`)),
    literal(turn.question),
    `## ${literal(turn.model)}`,
    defused(answerOf(turn)),
    result?.working && literal(result.working),
    ...(result?.citations ?? []).map(quoted),
    ...(turn.findings ?? []).flatMap(({ check, citation }) => [`**${literal(check)}**`, quoted(citation)]),
    scan?.unmet.length && literal(t("Nothing found for: {checks}", { checks: scan.unmet.join(", ") })),
    ...(turn.records ?? []).flatMap((record) => [table(record), ...unreadNotes(record.coverage.unread).map(literal)]),
    ...[...cautions(turn), turn.problem].filter(Boolean).map((note) => `*${literal(note)}*`),
    result && `*${[coverageNote(result.coverage), result.found && supportNote(result.support)].filter(Boolean).join(" · ")}*`,
  ];
}

export function exportMarkdown({ fields, turns }, title) {
  const system = fields.system ? [`## ${t("System prompt")}`, literal(fields.system)] : [];
  const text = [`# ${literal(title)}`, ...system, ...turns.flatMap(blocks)].filter(Boolean).join("\n\n");
  download(new Blob([`${text}\n`], { type: "text/markdown" }), `${title}.md`);
}
