// What stands under an answer: its quotes, or the nearest passages if there is none. Each opens its passage.
import { byId, el } from "./dom.js";

const PREVIEW = 160; // characters

export function citationList(citations) {
  const item = (citation) => {
    const label = [el("small", {}, [source(citation)]), el("q", {}, [citation.quote.replaceAll("\t", " | ")])];
    return entry(citation, [...label, ...(citation.cells ?? []).map(cell)]);
  };
  return el("ol", { className: "citations", ariaLabel: "Citations" }, citations.map(item));
}

export function nearestList(hits) {
  const item = (hit) => {
    const letters = [...hit.text.replaceAll("\t", " | ")];
    const preview = letters.slice(0, PREVIEW).join("") + (letters.length > PREVIEW ? "…" : "");
    return entry({ ...hit, passage: hit.text, quote: "" }, [el("small", {}, [source(hit)]), preview]);
  };
  const list = el("ol", { className: "citations", ariaLabel: "Nearest passages" }, hits.map(item));
  return el("div", { className: "nearest" }, ["The nearest passages:", list]);
}

const entry = (citation, label) => el("li", {}, [el("button", { type: "button", onclick: () => open(citation) }, label)]);

const cell = ({ heading, place, text }) =>
  el("span", { className: "cell" }, [`${heading ? `${heading}: ` : ""}${text}${place ? ` (${place})` : ""}`]);

const source = ({ file, page, location }) => [...new Set([file, page && `page ${page}`, location])].filter(Boolean).join(", ");

function open(citation) {
  const { passage, quote } = citation;
  const start = passage.indexOf(quote);
  const mark = el("mark", {}, [quote]);
  byId("passage-title").textContent = source(citation);
  byId("passage").replaceChildren(passage.slice(0, start), mark, passage.slice(start + quote.length));
  byId("passage-dialog").showModal();
  mark.scrollIntoView({ block: "center" });
}
