// Starts the page, and draws the conversation that its address names.
import { connect, server } from "./api.js";
import { modelOf, readAhead } from "./attachments.js";
import { renderComposer } from "./composer.js";
import { newId } from "./conversation.js";
import { Conversations } from "./conversations.js";
import { ask, labelled, openPanel, wide } from "./dialogs.js";
import { byId, el, reconcile } from "./dom.js";
import { forgetKey, storedKey } from "./key.js";
import { t, translatePage } from "./language.js";
import { closeSource } from "./source.js";
import { TurnView } from "./turns.js";

const [scroller, chats] = [byId("scroller"), byId("chats")];
const views = new WeakMap(); // by turn. A turn from another tab is a new object, and gets a new view.
let conversations = null;
let current = null;
let watched = null; // the turn that was running when the page was last drawn
let frame = 0;
let following = true;

function renderSoon() {
  frame ||= requestAnimationFrame(render);
}

function render() {
  cancelAnimationFrame(frame);
  frame = 0;
  if (!current) return;
  if (current.deleted) return void show(newId());
  for (const turn of current.turns) {
    if (!views.has(turn)) views.set(turn, new TurnView(current, turn));
    views.get(turn).update();
  }
  reconcile(byId("turns"), current.turns.map((turn) => views.get(turn).node));
  byId("turns").classList.toggle("running", Boolean(current.running));
  const running = current.running?.turn ?? null;
  if (running && running !== watched) following = true;
  if (!running && current.turns.includes(watched)) byId("announcer").textContent = views.get(watched).summary;
  watched = running;
  byId("model").value = modelOf(current) ?? "";
  byId("system").classList.toggle("set", Boolean(current.fields.system));
  renderComposer(current);
  conversations.render(current.id);
}

async function show(id) {
  history.replaceState(null, "", `#${id}`);
  const next = await conversations.open(id);
  if (location.hash !== `#${id}`) return; // the user has gone on meanwhile
  if (next.deleted) return show(newId());
  if (current && next.empty) Object.assign(next.fields, { model: current.fields.model, thinking: current.fields.thinking });
  if (!current?.running) current?.reading?.controller.abort();
  closeSource();
  if (!wide.matches) chats.close();
  current = next;
  following = true;
  render();
  scroller.scrollTop = scroller.scrollHeight;
  if (matchMedia("(pointer: fine)").matches) byId("text").focus(); // a phone's keyboard would cover the conversation
}

const showAddressed = () => show(/^#([\w-]{1,40})$/.exec(location.hash)?.[1] ?? newId());

function configure(fields) {
  current.change({ fields });
  readAhead(current);
}

function enableControls() {
  byId("model").append(...server.models.map((name) => el("option", { value: name }, [name])));
  byId("model").onchange = ({ target }) => configure({ model: target.value });
  byId("system").onclick = async () => {
    const text = el("textarea", { value: current.fields.system, rows: 6, dir: "auto" });
    const question = { title: t("System prompt"), note: t("The model follows these instructions throughout this conversation.") };
    if (await ask({ ...question, fields: [labelled(t("Instructions"), text)], actions: { save: t("Save") } })) configure({ system: text.value.trim() });
  };
  byId("new").onclick = () => (location.hash = newId());
  byId("forget").onclick = () => conversations.forgetEverything();
  byId("lock").hidden = !storedKey();
  byId("lock").onclick = () => {
    closeSource();
    forgetKey();
    location.reload();
  };
  addEventListener("hashchange", showAddressed);
  addEventListener("beforeunload", (event) => conversations.atRisk && event.preventDefault());
}

byId("menu").onclick = () => (chats.open ? chats.close() : openPanel(chats));
byId("chats-close").onclick = () => chats.close();
chats.onclick = ({ target }) => {
  if (!wide.matches && (target.matches("a") || target === chats)) chats.close(); // the second is its backdrop
};
wide.onchange = () => {
  byId("source").close();
  chats.close();
  chats.open = wide.matches;
};

// The view follows a growing reply until the user scrolls up, and again once they return to the end.
let lastTop = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
scroller.onclick = ({ target }) => {
  if (target.closest("summary, .citation, textarea")) following = false;
};
const follower = new ResizeObserver(() => following && (scroller.scrollTop = scroller.scrollHeight));
for (const node of [byId("turns"), scroller]) follower.observe(node);

translatePage();
chats.open = wide.matches;
try {
  await connect();
  conversations = new Conversations(renderSoon);
  const kept = await conversations.load().then(() => true, () => false);
  enableControls();
  await showAddressed();
  if (!kept) current.report(t("The conversations in this browser could not be opened, and new ones will not be kept."));
} catch (error) {
  byId("problem").append(el("p", {}, [error.message, " ", t("Reload the page to try again.")]));
}
