// One conversation: what it holds, and how that reaches the store. It knows neither the server nor the screen.
import { t } from "./language.js";

const FIELDS = { title: "", draft: "", system: "", model: null, thinking: false, updated: 0 };

let latest = 0;

// Ids sort in the order in which they were made, in all tabs.
export function newId() {
  latest = Math.max(latest + 1, Date.now());
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return `${latest.toString(36).padStart(9, "0")}-${random.toString(36)}`;
}

function merged(records, changed = [], removed = []) {
  if (!changed.length && !removed.length) return records;
  const byId = new Map([...records, ...changed].map((record) => [record.id, record]));
  for (const id of removed) byId.delete(id);
  return [...byId.values()].sort((one, other) => (one.id < other.id ? -1 : 1));
}

export class Conversation {
  fields = { ...FIELDS };
  turns = [];
  attachments = [];
  // The rest lasts only as long as the tab.
  problems = [];
  running = null; // {controller, turn}: what the user has started and can stop
  reading = null; // {controller, finished, state}: the model reading the documents ahead of a question
  progress = null; // the server's latest report of either
  transfers = new Map(); // {controller, finished} for each document that is on its way, by id
  secrets = new Map(); // {password, upload} for each encrypted document, by id
  unsaved = false; // a write has failed
  #store;
  #notify;
  #deleted = false;

  // `notify` is called with the conversation after every change to it.
  constructor(id, store, notify) {
    this.id = id;
    this.#store = store;
    this.#notify = notify;
  }

  get documents() {
    return this.attachments.filter(({ kind }) => kind === "document");
  }

  get library() {
    return this.attachments.find(({ kind }) => kind === "library");
  }

  // What a question would be about.
  get sources() {
    return this.attachments.filter(({ kind }) => kind !== "image");
  }

  get images() {
    return this.attachments.filter(({ kind }) => kind === "image");
  }

  // Nothing that was made from a file with a password may reach the disk, and any later turn may repeat it.
  get private() {
    return [...this.attachments, ...this.turns].some((record) => record.private);
  }

  get empty() {
    const { title, draft, system } = this.fields;
    return !(title || draft || system || this.turns.length || this.attachments.length);
  }

  // Takes in a change that is already stored.
  apply({ fields, turns, attachments, removed, emptied, deleted }) {
    if (emptied) Object.assign(this, { turns: [], attachments: [], fields: { ...this.fields, title: "", draft: "", system: "" } });
    if (deleted) {
      this.#deleted = true;
      for (const work of [this.running, this.reading, ...this.transfers.values()]) work?.controller.abort();
    }
    for (const id of removed ?? []) this.transfers.get(id)?.controller.abort(); // or its arrival would bring it back
    Object.assign(this.fields, fields);
    this.turns = merged(this.turns, turns, removed);
    this.attachments = merged(this.attachments, attachments, removed);
    this.changed();
  }

  // Makes a change and stores it. Fields that were chosen while it was empty go with its first contents.
  change({ fields = {}, turns = [], attachments = [], removed = [] }) {
    if (this.#deleted) return;
    const wasEmpty = this.empty;
    if (wasEmpty) fields = { ...this.fields, updated: Date.now(), ...fields };
    this.apply({ fields, turns, attachments, removed });
    if (this.empty) {
      if (!wasEmpty) this.#write({ emptied: true });
      return;
    }
    if (this.private && fields.draft) fields = { ...fields, draft: "" };
    this.#write({ fields, turns: turns.filter((turn) => !turn.private), attachments, removed });
  }

  async delete() {
    const change = { emptied: true, deleted: true };
    this.apply(change);
    await this.#write(change);
  }

  get deleted() {
    return this.#deleted;
  }

  report(problem) {
    if (!this.problems.includes(problem)) this.problems = [...this.problems, problem];
    this.changed();
  }

  changed() {
    this.#notify(this);
  }

  async #write(change) {
    try {
      await this.#store.write(this.id, change);
    } catch {
      this.unsaved = true;
      this.report(t("This browser could not keep the conversation. Export it before you leave."));
    }
  }
}
