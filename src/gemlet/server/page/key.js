// The API key: asked for when the server refuses a request, and kept until the tab closes.
import { ask, labelled } from "./dialogs.js";
import { el } from "./dom.js";
import { t } from "./language.js";

const NAME = "gemlet-key";
let asking = null;

export const storedKey = () => sessionStorage.getItem(NAME);

export const forgetKey = () => sessionStorage.removeItem(NAME);

// Resolves once a key has been given. Requests that are refused together share one dialog.
export function askForKey() {
  asking ??= prompt().finally(() => (asking = null));
  return asking;
}

async function prompt() {
  const input = el("input", { type: "password", autocomplete: "off", required: true, pattern: "\\s*[!-~]+\\s*" });
  const question = {
    title: t("This server needs a key"),
    note: storedKey()
      ? t("The server refused that key. Try another.")
      : t("Enter the key that the server was started with. It is kept in this tab only."),
    fields: [labelled(t("API key"), input)],
    actions: { given: t("Continue") },
    cancel: false,
  };
  while (!(await ask(question))); // nothing on the page works without one
  sessionStorage.setItem(NAME, input.value.trim());
}
