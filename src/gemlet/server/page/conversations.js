// All of a key's conversations, and their list beside the page.
import { release, server } from "./api.js";
import { releaseUpload } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { ask, confirmed, labelled } from "./dialogs.js";
import { button, byId, el, reconcile } from "./dom.js";
import { exportMarkdown } from "./export.js";
import { forgetKey } from "./key.js";
import { t } from "./language.js";
import { closeSource } from "./source.js";
import { Store } from "./store.js";

const titleOf = ({ title, draft }) => title || [...(draft ?? "").trim().slice(0, 200)].slice(0, 60).join("") || t("Untitled");

export class Conversations {
  #store = new Store(server.store, (id, change) => this.#changedElsewhere(id, change));
  #listed = new Map(); // the fields of each conversation that holds something, by id
  #opened = new Map(); // promises of those that this tab has shown. One goes on running when another is shown.
  #loaded = new Set();
  #rows = new Map();
  #notify;

  // `notify` is called after every change to any of them.
  constructor(notify) {
    this.#notify = notify;
  }

  async load() {
    for (const fields of await this.#store.all("conversations")) this.#listed.set(fields.id, fields);
  }

  // An id that is not known gives an empty conversation.
  open(id) {
    if (!this.#opened.has(id)) this.#opened.set(id, this.#read(id));
    return this.#opened.get(id);
  }

  async #read(id) {
    const conversation = new Conversation(id, this.#store, () => {
      if (conversation.empty) this.#listed.delete(id);
      else this.#listed.set(id, conversation.fields);
      this.#notify();
    });
    if (this.#listed.has(id)) conversation.apply(await this.#store.read(id));
    this.#loaded.add(conversation);
    return conversation;
  }

  async #changedElsewhere(id, change) {
    if (this.#opened.has(id)) return (await this.open(id)).apply(change);
    if (change.emptied) this.#listed.delete(id);
    else this.#listed.set(id, { ...this.#listed.get(id), ...change.fields });
    this.#notify();
  }

  // Whether leaving the page would lose something.
  get atRisk() {
    return [...this.#loaded].some((one) => one.running?.turn || (one.unsaved && !one.empty) || one.turns.some((turn) => turn.private));
  }

  render(currentId) {
    const newestFirst = [...this.#listed].sort(([, one], [, other]) => other.updated - one.updated);
    reconcile(byId("chat-list"), newestFirst.map(([id, fields]) => this.#row(id, titleOf(fields), id === currentId)));
  }

  #row(id, title, isCurrent) {
    if (!this.#rows.has(id)) {
      this.#rows.set(id, el("li", {}, [el("a", { href: `#${id}`, dir: "auto" }), button("⋯", () => this.#manage(id), { className: "quiet" })]));
    }
    const row = this.#rows.get(id);
    const [link, more] = row.children;
    if (link.textContent !== title) {
      link.textContent = title;
      more.ariaLabel = t("Rename, export or delete {title}", { title });
    }
    link.ariaCurrent = isCurrent ? "page" : null;
    return row;
  }

  async #manage(id) {
    const conversation = await this.open(id);
    const title = titleOf(conversation.fields);
    const name = el("input", { value: title, required: true, pattern: ".*\\S.*", maxLength: 200, dir: "auto" });
    const actions = { rename: t("Rename"), export: t("Export"), delete: t("Delete") };
    const action = await ask({ title: t("Conversation"), fields: [labelled(t("Name"), name)], actions });
    if (action === "rename") conversation.change({ fields: { title: name.value.trim() } });
    if (action === "export") exportMarkdown(conversation, title);
    if (action !== "delete") return;
    if (!(await confirmed(t("Delete “{title}”?", { title }), t("Its messages and its documents are removed from this browser."), t("Delete")))) return;
    for (const document of conversation.documents) releaseUpload(conversation, document);
    await conversation.delete();
  }

  async forgetEverything() {
    const note = t("All your conversations and their documents are removed from this browser and from the server's memory.");
    if (!(await confirmed(t("Forget everything?"), note, t("Forget everything")))) return;
    closeSource();
    const stored = await this.#store.all("attachments").catch(() => []);
    const secrets = [...this.#loaded].flatMap((conversation) => [...conversation.secrets.values()]);
    for (const conversation of this.#loaded) conversation.apply({ emptied: true, deleted: true });
    this.#loaded.clear();
    await this.#store.erase();
    await Promise.all([...stored, ...secrets].map(({ upload }) => upload && release(`documents/${upload}`)));
    forgetKey();
    location.reload();
  }
}
