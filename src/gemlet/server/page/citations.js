// Quotes under an answer. Each opens the passage that it was taken from.
import { byId, el } from "./dom.js";

export function citationList(citations) {
  const item = (citation) => {
    const label = [el("small", {}, [citation.source]), el("q", {}, [citation.quote])];
    return el("li", {}, [el("button", { type: "button", onclick: () => open(citation) }, label)]);
  };
  return el("ol", { className: "citations", ariaLabel: "Citations" }, citations.map(item));
}

function open({ source, before, quote, after }) {
  const mark = el("mark", {}, [quote]);
  byId("passage-title").textContent = source;
  byId("passage").replaceChildren(before, mark, after);
  byId("passage-dialog").showModal();
  mark.scrollIntoView({ block: "center" });
}
