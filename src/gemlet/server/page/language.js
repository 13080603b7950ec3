// The interface is written in English, and shown in Chinese to browsers that prefer that.
import { CHINESE } from "./chinese.js";

const preferred = navigator.languages.find((tag) => /^(zh|en)\b/i.test(tag)) ?? "en";
export const language = /^zh/i.test(preferred) ? "zh-Hans" : "en";

// Each {name} in the text is replaced by that one of `values`.
export function t(text, values = {}) {
  const translated = language === "en" ? text : (CHINESE[text] ?? text);
  return translated.replace(/\{(\w+)\}/g, (_, name) => values[name].toLocaleString(language));
}

// For the text that is in index.html.
export function translatePage() {
  document.documentElement.lang = language;
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) texts.currentNode.data = t(texts.currentNode.data);
  for (const name of ["aria-label", "title", "placeholder", "data-drop"]) {
    for (const node of document.querySelectorAll(`[${name}]`)) node.setAttribute(name, t(node.getAttribute(name)));
  }
}
