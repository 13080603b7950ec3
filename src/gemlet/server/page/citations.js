// Quotes under an answer. Each opens the passage that it was taken from.
import { byId, el } from "./dom.js";

export function citationList(citations) {
  const item = (citation) => {
    const label = [el("small", {}, [source(citation)]), el("q", {}, [citation.quote.replaceAll("\t", " | ")])];
    return el("li", {}, [el("button", { type: "button", onclick: () => open(citation) }, label)]);
  };
  return el("ol", { className: "citations", ariaLabel: "Citations" }, citations.map(item));
}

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
