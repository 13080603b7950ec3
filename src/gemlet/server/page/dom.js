// The only way that this page makes elements: strings become text nodes, and nothing is ever parsed as HTML.
import { t } from "./language.js";

// Children that are false, 0, null or undefined are left out, so that `condition && child` can be one.
export function el(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

export const byId = (id) => document.getElementById(id);

export const button = (label, onclick, properties = {}) => el("button", { type: "button", onclick, ...properties }, [label]);

export const fold = (label, contents) => el("details", {}, [el("summary", {}, [label]), el("div", {}, contents)]);

// Makes `nodes` the children of `parent`. Those that stay are not moved, so they keep their focus and selection.
export function reconcile(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function copyButton(text) {
  const node = button(t("Copy"), async () => {
    node.textContent = (await copy(text())) ? t("Copied") : t("Not copied");
    setTimeout(() => (node.textContent = t("Copy")), 1500);
  });
  return node;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Plain HTTP from another machine has no clipboard API.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}
