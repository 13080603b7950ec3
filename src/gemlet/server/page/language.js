// The interface is written in English, and shown in Chinese to browsers that prefer that.
import { CHINESE, SERVER_CHINESE } from "./chinese.js";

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

// The server writes in English, so its common sentences are known by their wording.
const SERVER_PATTERNS = Object.entries(language === "en" ? {} : SERVER_CHINESE).map(([english, chinese]) => {
  const escaped = english.replace(/[.()]/g, "\\$&");
  const source = escaped.replace(/\{(\w+)\}/g, (_, name) => `(?<${name}>${name === "numbers" ? "[\\d, -]+" : ".+"})`);
  return [new RegExp(`^${source}$`, "s"), chinese];
});

// A message, a warning or a place as the user should read it, without advice that is for the command line.
export function fromServer(text) {
  text = text.replaceAll("; if that is wrong, give --encoding", "");
  for (const [pattern, chinese] of SERVER_PATTERNS) {
    const values = pattern.exec(text);
    if (values) return chinese.replace(/\{(\w+)\}/g, (_, name) => (name === "pages" ? fromServer(values.groups.pages) : values.groups[name]));
  }
  return text;
}
