// Markdown's blocks, as DOM nodes. Text that stops anywhere renders sensibly, since a reply arrives in pieces.
import { copyButton, el } from "./dom.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const MAX_DEPTH = 12;
const MAX_COLUMNS = 100;

// Blocks that have not changed stay in place, and so does a selection in them.
export function renderMarkdown(parent, text) {
  const nodes = blocks(text.split(/\r?\n/), 0);
  const old = [...parent.children];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}

// Each reader takes the lines and an index, and gives [node, next index] if its kind of block starts there.
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [el("p", {}, [lines.join("\n")])];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    for (const reader of [code, heading, rule, quote, list, table, paragraph]) {
      const found = reader(lines, at, depth);
      if (!found) continue;
      nodes.push(found[0]);
      at = found[1];
      break;
    }
  }
  return nodes;
}

function until(lines, at, test) {
  while (at < lines.length && !test(lines[at], at)) at++;
  return at;
}

const indent = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(indent(line), most));
const untab = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
const startsBlock = (lines, at) =>
  [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(lines[at])) || alignments(lines, at);

function code(lines, at) {
  const [, margin, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = until(lines, at + 1, closes);
  const text = lines.slice(at + 1, end).map((line) => dedent(line, margin.length)).join("\n");
  const bar = el("div", {}, [el("span", {}, [language]), copyButton(() => text)]);
  return [el("div", { className: "code" }, [bar, el("pre", { tabIndex: 0 }, [el("code", {}, [text])])]), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [el(`h${Math.min(marks.length + 1, 6)}`, {}, inline(text)), at + 1];
}

const rule = (lines, at) => RULE.test(lines[at]) && [el("hr"), at + 1];

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [el("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const node = first[2] ? el("ol", { start: Number(first[2]) }) : el("ul");
  for (let item = first; item && !item[2] === !first[2] && !RULE.test(lines[at]); item = ITEM.exec(lines[at] ?? "")) {
    // Models indent nested lists by two, three or four spaces, whatever the marker's width.
    const end = until(lines, at + 1, (line) => line.trim() && indent(untab(line)) < item[1].length + 2);
    const rest = lines.slice(at + 1, end).map((line) => dedent(untab(line), item[0].length));
    node.append(el("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [node, at];
}

const cells = (line) =>
  line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));

function alignments(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const marks = cells(lines[at + 1]);
  if (marks.length > MAX_COLUMNS || !marks.every((mark) => /^:?-+:?$/.test(mark))) return null;
  return marks.map((mark) => (!mark.endsWith(":") ? "" : mark.startsWith(":") ? "center" : "right"));
}

function table(lines, at) {
  const classes = alignments(lines, at);
  if (!classes) return null;
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const row = (line, tag) =>
    el("tr", {}, cells(line).map((cell, column) => el(tag, { className: classes[column] ?? "" }, inline(cell))));
  const head = el("thead", {}, [row(lines[at], "th")]);
  const body = el("tbody", {}, lines.slice(at + 2, end).map((line) => row(line, "td")));
  return [el("div", { className: "table", tabIndex: 0 }, [el("table", {}, [head, body])]), end];
}

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, index) => !line.trim() || startsBlock(lines, index));
  return [el("p", { dir: "auto" }, inline(lines.slice(at, end).join("\n").trim())), end];
}
