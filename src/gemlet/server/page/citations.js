// Quotes and passages as buttons. `open` shows one in its source.
import { el } from "./dom.js";
import { fromServer } from "./language.js";
import { oneLine, place } from "./wording.js";

const PREVIEW = 160; // characters

// The rows of a table stay on lines of their own.
const tidy = (text) => (text.includes("\t") ? text.replaceAll("\t", " | ") : oneLine(text));

export function citationButton(citation, open) {
  const remark = citation.remark && el("small", { className: "caution" }, [citation.remark]);
  const label = [remark, el("small", {}, [place(citation)]), el("q", {}, [tidy(citation.quote)]), ...(citation.cells ?? []).map(cell)];
  return el("button", { type: "button", className: "citation", onclick: () => open(citation) }, label);
}

export function passageButton(hit, open) {
  const letters = [...tidy(hit.text)];
  const preview = letters.slice(0, PREVIEW).join("") + (letters.length > PREVIEW ? "…" : "");
  const onclick = () => open({ ...hit, passage: hit.text, quote: "" });
  return el("button", { type: "button", className: "citation passage", onclick }, [el("small", {}, [place(hit)]), preview]);
}

export const list = (label, buttons) => el("ol", { className: "citations", ariaLabel: label }, buttons.map((one) => el("li", {}, [one])));

const cell = ({ heading, place, text }) =>
  el("span", { className: "cell" }, [`${heading ? `${heading}: ` : ""}${text}${place ? ` (${fromServer(place)})` : ""}`]);
