// Questions to the user, and the panels beside the conversation.
import { button, el } from "./dom.js";
import { t } from "./language.js";

let dialogs = 0;

// `actions` maps names to labels. It resolves to the name that was chosen, or to "". Enter chooses the first.
export function ask({ title, note, fields = [], actions, cancel = true, danger = false }) {
  const heading = el("h2", { id: `dialog-${++dialogs}` }, [title]);
  const buttons = Object.entries(actions).map(([value, label]) => el("button", { value, formNoValidate: true }, [label]));
  Object.assign(buttons[0], { className: danger ? "primary danger" : "primary", formNoValidate: false });
  if (cancel) buttons.push(button(t("Cancel"), () => dialog.close(), { autofocus: danger }));
  const contents = [heading, note && el("p", {}, [note]), ...fields, el("div", { className: "actions" }, buttons)];
  const dialog = el("dialog", { className: "question" }, [el("form", { method: "dialog" }, contents)]);
  dialog.setAttribute("aria-labelledby", heading.id);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue);
    };
  });
}

export const confirmed = (title, note, action) => ask({ title, note, actions: { yes: action }, danger: true });

export const labelled = (label, control) => el("label", {}, [el("span", {}, [label]), control]);

// Beside the conversation where there is room for both, and otherwise over it.
export const wide = matchMedia("(min-width: 60rem)");

export function openPanel(panel) {
  if (panel.open) return;
  if (wide.matches) panel.show();
  else panel.showModal();
}
