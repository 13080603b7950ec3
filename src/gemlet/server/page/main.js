// The conversation, and the controls that drive it.
import { events, request } from "./api.js";
import { Attachments } from "./attachments.js";
import { byId, el } from "./dom.js";
import { ReplyTurn, userTurn } from "./turns.js";

const input = byId("text");
const report = (message) => (byId("problem").textContent = message);
const attachments = new Attachments(report, () => model);
let history = [];
let model = null;
let running = null;
let following = true;

async function findModel() {
  if (model) return;
  const { data } = await (await request("v1/models")).json();
  const names = data.filter(({ task }) => task !== "embedding").map(({ id }) => id);
  model = names[0];
  const choice = el("select", { ariaLabel: "Model" }, names.map((name) => el("option", { value: name }, [name])));
  choice.onchange = () => (model = choice.value);
  byId("model").replaceChildren(names.length > 1 ? choice : model);
}

async function send() {
  if (running) return;
  setRunning(new AbortController());
  const { signal } = running;
  report("");
  try {
    await findModel();
    if ((await attachments.arrived()) && !signal.aborted) await exchange(signal);
  } catch (error) {
    report(error.message);
  }
  setRunning(null);
}

async function exchange(signal) {
  const text = input.value.trim();
  if (!text && !attachments.images.length) return;
  if (attachments.images.length && attachments.documents.length) {
    throw new Error("A message can be about images or about documents: remove one kind.");
  }
  const images = attachments.takeImages();
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const message = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const [asked, reply, earlier] = [userTurn(text, images), new ReplyTurn(), history];
  byId("turns").append(asked, reply.node);
  setText("");
  following = true;
  let problem = null;
  try {
    for await (const chunk of ask(message, signal)) reply.take(chunk);
  } catch (error) {
    if (!signal.aborted) problem = error.message;
  }
  reply.finish({ stopped: signal.aborted, problem });
  // Only pairs are kept, because Gemma's templates need the roles to alternate.
  if (reply.text.trim()) earlier.push(message, { role: "assistant", content: reply.text });
  else if (problem && !input.value && !signal.aborted) {
    asked.remove();
    reply.node.remove();
    setText(text);
    attachments.restoreImages(images);
    report(problem);
  }
  byId("announcer").textContent = reply.node.querySelector(".answer").innerText;
}

function ask(message, signal) {
  if (attachments.documents.length) return attachments.ask(message.content, byId("think").checked, signal);
  const body = { model, messages: [...history, message], stream: true, stream_options: { include_usage: true } };
  if (byId("think").checked) body.reasoning_effort = "medium";
  return events("v1/chat/completions", body, signal);
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches("#send, #stop")) input.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function setText(text) {
  input.value = text;
  fitInput();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

const attach = (files) => {
  report("");
  for (const file of files) attachments.add(file);
  input.focus();
};

input.oninput = fitInput;
input.onkeydown = (event) => {
  // Safari ends a composition before the keydown of the Enter that confirms it, and marks that key only by 229.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey) return;
  event.preventDefault();
  send();
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("stop").onclick = () => running?.abort();
byId("new").onclick = () => {
  running?.abort();
  history = [];
  attachments.clear();
  byId("turns").replaceChildren();
  report("");
  input.focus();
};
addEventListener("pagehide", () => attachments.clear());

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

// The view follows a growing reply until the user scrolls up, and again once they return to the end.
const scroller = byId("scroller");
let lastTop = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
scroller.onclick = ({ target }) => {
  if (target.matches("summary")) following = false;
};
new ResizeObserver(() => following && (scroller.scrollTop = scroller.scrollHeight)).observe(byId("turns"));

findModel().catch((error) => report(error.message));
