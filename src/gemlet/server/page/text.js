// A document's text as the model reads it, with its tables as tables and a quote marked.
import { button, el } from "./dom.js";
import { t } from "./language.js";
import { place } from "./wording.js";

const STRETCH = 100; // passages that are shown on each side of the quote, and then at each request for more
const MARKDOWN_ROW = /^\s*\|.*\|\s*$/;
const MARKDOWN_RULE = /^[\s|:-]+$/;
const HEADING = /^#{1,6} +/;

export const changedNote = () => el("p", { className: "caution" }, [t("The file has changed, and no longer holds this passage.")]);

export function showText(view, passages, citation) {
  const at = indexOf(passages, citation);
  const section = (index) => {
    const [passage, before] = [passages[index], passages[index - 1]];
    const label = passage.location !== before?.location && el("small", {}, [place({ ...passage, file: "" })]);
    return el("section", { dir: "auto" }, [label, ...blocks(passage.text, index === at ? spanOf(passage.text, citation) : [0, 0])]);
  };
  const sections = (from, to) => Array.from({ length: to - from }, (_, offset) => section(from + offset));
  let [first, end] = [Math.max(at - STRETCH, 0), Math.min(at + 1 + STRETCH, passages.length)];
  const earlier = button(t("Show earlier text"), () => {
    const [kept, from] = [earlier.nextElementSibling, Math.max(first - STRETCH, 0)];
    earlier.after(...sections(from, first));
    first = from;
    earlier.hidden = !first;
    kept.scrollIntoView({ block: "center" });
  });
  const later = button(t("Show later text"), () => {
    const to = Math.min(end + STRETCH, passages.length);
    later.before(...sections(end, to));
    end = to;
    later.hidden = end === passages.length;
  });
  earlier.hidden = !first;
  later.hidden = end === passages.length;
  const gone = at < 0 && citation.passage && changedNote();
  view.replaceChildren(el("div", { className: "text" }, [gone, earlier, ...sections(first, end), later]));
  view.scrollTop = 0;
  view.querySelector("mark")?.scrollIntoView({ block: "center", inline: "nearest" });
}

// A citation's passage may be only a piece of the document's, and the same words may stand in several places.
export function indexOf(passages, { passage, quote, location }) {
  if (!passage) return -1;
  const words = quote || passage.slice(-200);
  const isThere = (one) => location.endsWith(one.location); // a finding's location starts with its clause
  const tests = [
    (one) => isThere(one) && one.text === passage,
    (one) => one.text === passage,
    (one) => isThere(one) && one.text.includes(words),
    (one) => one.text.includes(words),
  ];
  for (const test of tests) {
    const index = passages.findIndex(test);
    if (index >= 0) return index;
  }
  return -1;
}

// Without a quote, all of the passage is meant.
function spanOf(text, { quote }) {
  return quote ? [text.indexOf(quote), text.indexOf(quote) + quote.length] : [0, text.length];
}

// Lines and cells are handled as spans of the text, so that a quote can cross any of them.
function blocks(text, [from, to]) {
  const marked = (start, end) => {
    const [left, right] = [Math.max(start, from), Math.min(end, to)];
    if (left >= right) return [text.slice(start, end)];
    return [text.slice(start, left), el("mark", {}, [text.slice(left, right)]), text.slice(right, end)];
  };
  const nodes = [];
  let [start, table] = [0, null];
  for (const line of text.split("\n")) {
    const isMarkdown = MARKDOWN_ROW.test(line);
    // Indented lines of a text file are no table, but a row may start with empty cells.
    if (isMarkdown || (table ? line : line.trimStart()).includes("\t")) {
      if (!table) nodes.push(el("div", { className: "table", tabIndex: 0 }, [(table = el("table"))]));
      const tag = table.rows.length ? "td" : "th";
      const cells = cellSpans(line, isMarkdown).map(([left, right]) => el(tag, {}, marked(start + left, start + right)));
      if (!(isMarkdown && MARKDOWN_RULE.test(line))) table.append(el("tr", {}, cells));
    } else {
      const marks = HEADING.exec(line)?.[0].length ?? 0;
      if (line.trim()) nodes.push(el(marks ? "h3" : "p", {}, marked(start + marks, start + line.length)));
      table = null;
    }
    start += line.length + 1;
  }
  return nodes;
}

function cellSpans(line, isMarkdown) {
  const borders = [...line.matchAll(isMarkdown ? /(?<!\\)\|/g : /\t/g)].map(({ index }) => index);
  const edges = isMarkdown ? borders : [-1, ...borders, line.length];
  return edges.slice(1).map((edge, column) => [edges[column] + 1, edge]);
}
