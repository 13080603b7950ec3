// The box in which messages are written, with what is attached to them.
import { server } from "./api.js";
import { addFiles, addLibrary, readAhead, remove } from "./attachments.js";
import { ask, labelled } from "./dialogs.js";
import { button, byId, el, reconcile } from "./dom.js";
import { sendDraft, stop } from "./exchange.js";
import { fromServer, t } from "./language.js";
import { startExtraction, startScan } from "./reviews.js";
import { closeSource, openSource } from "./source.js";
import { progressNote } from "./wording.js";

const input = byId("text");
const chips = new WeakMap(); // by attachment
let current = null;

export function renderComposer(conversation) {
  current = conversation;
  const { fields, running, sources, attachments } = conversation;
  if (input.value !== fields.draft) {
    input.value = fields.draft;
    fitInput();
  }
  input.disabled = false;
  input.placeholder = sources.length ? t("Ask about these documents") : t("Write a message");
  if (document.activeElement === byId(running ? "send" : "stop")) input.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("think").checked = fields.thinking;
  byId("library").hidden = !server.libraries.length || Boolean(conversation.library);
  // Not `disabled`, which would take the keyboard's focus from the button that started the work.
  for (const id of ["scan", "extract"]) Object.assign(byId(id), { hidden: !sources.length, ariaDisabled: Boolean(running) });
  reconcile(byId("attachments"), attachments.map((attachment) => chipOf(conversation, attachment)));
  const privacy = conversation.private ? [t("Messages about a file with a password are not kept after you leave the page.")] : [];
  showLines(byId("warnings"), [...attachments.flatMap(({ warnings }) => warnings ?? []).map(fromServer), ...privacy]);
  showLines(byId("problem"), conversation.problems);
}

// Only new lines are touched, since a screen reader reads out each one that is.
function showLines(box, lines) {
  const shown = new Map([...box.children].map((node) => [node.textContent, node]));
  reconcile(box, [...new Set(lines)].map((line) => shown.get(line) ?? el("p", {}, [line])));
}

function chipOf(conversation, attachment) {
  const { kind, name, url } = attachment;
  if (!chips.has(attachment)) {
    const label = kind === "document" ? button(name, () => openSource(conversation, { file: name }), { className: "name" }) : el("span", { className: "name" }, [name]);
    const take = () => {
      closeSource();
      remove(conversation, attachment);
      input.focus();
    };
    const close = button("×", take, { ariaLabel: t("Remove {name}", { name }) });
    chips.set(attachment, el("li", { className: kind }, [url && el("img", { src: url, alt: "" }), label, el("small"), close]));
  }
  const chip = chips.get(attachment);
  const state = kind === "image" ? "" : stateOf(conversation, attachment);
  if (chip.querySelector("small").textContent !== state) chip.querySelector("small").textContent = state;
  return chip;
}

function stateOf(conversation, attachment) {
  if (conversation.transfers.has(attachment.id)) return t("Opening…");
  if (attachment.kind === "document" && !attachment.warnings) return t("Not read yet");
  if (conversation.reading?.state === "ready") return t("Ready");
  if (conversation.reading?.state !== "reading" || conversation.transfers.size) return "";
  return progressNote(conversation) || `${t("Reading")}…`;
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function attach(files) {
  if (!current) return;
  addFiles(current, files);
  input.focus();
}

input.oninput = () => {
  current.change({ fields: { draft: input.value } });
  fitInput();
};
// Safari ends a composition before the keydown of the Enter that confirms it, and marks that key only by 229.
const isComposing = (event) => event.isComposing || event.keyCode === 229;
input.onkeydown = (event) => {
  if (isComposing(event) || event.key !== "Enter" || event.shiftKey) return;
  event.preventDefault();
  sendDraft(current);
};
byId("composer").onkeydown = (event) => {
  if (event.key === "Escape" && !isComposing(event)) stop(current);
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  sendDraft(current);
};
byId("stop").onclick = () => stop(current);
byId("scan").onclick = () => current.running || startScan(current);
byId("extract").onclick = () => current.running || startExtraction(current);
byId("think").onchange = ({ target }) => {
  current.change({ fields: { thinking: target.checked } });
  readAhead(current);
};
byId("library").onclick = async () => {
  const choice = el("select", {}, server.libraries.map((name) => el("option", { value: name }, [name])));
  const question = { title: t("Ask about a library"), note: t("A library is a folder of documents on the server.") };
  if (await ask({ ...question, fields: [labelled(t("Library"), choice)], actions: { add: t("Add") } })) addLibrary(current, choice.value);
};

byId("attach").onclick = () => byId("picker").click();
byId("picker").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
document.addEventListener("paste", (event) => {
  // Office programs put a picture of the selection beside its text.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", name === "dragover");
    if (name === "drop") attach(event.dataTransfer.files);
  });
}
