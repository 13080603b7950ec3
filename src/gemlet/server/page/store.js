// Conversations in the browser's IndexedDB. docs/reference/stored-formats.md describes the records.
//
// A turn or an attachment is a record of its own, and a conversation's fields are merged into what is stored, so two
// tabs never overwrite each other's work. Each change is also posted to the other tabs.

const VERSION = 1;
const PARTS = ["turns", "attachments"];
const ALL = ["conversations", ...PARTS];

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const partsOf = (id) => IDBKeyRange.bound([id], [id, []]); // an array sorts after every string

export class Store {
  #name;
  #database;
  #channel;

  // `onChange` gets a conversation's id and a change that another tab has made to it.
  constructor(name, onChange) {
    this.#name = `gemlet-${name}`;
    this.#channel = new BroadcastChannel(this.#name);
    this.#channel.onmessage = ({ data }) => onChange(data.id, data.change);
    this.#database = this.#open();
  }

  async #open() {
    const request = indexedDB.open(this.#name, VERSION);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("conversations", { keyPath: "id" });
      for (const part of PARTS) request.result.createObjectStore(part, { keyPath: ["conversation", "id"] });
    };
    const database = await result(request);
    // Another tab is forgetting everything, or belongs to a later release.
    database.onversionchange = () => {
      database.close();
      location.reload();
    };
    return database;
  }

  async all(part) {
    return result((await this.#database).transaction(part).objectStore(part).getAll());
  }

  // In the form of a change that would make the conversation from nothing.
  async read(id) {
    const transaction = (await this.#database).transaction(ALL);
    const [fields, turns, attachments] = await Promise.all([
      result(transaction.objectStore("conversations").get(id)),
      ...PARTS.map((part) => result(transaction.objectStore(part).getAll(partsOf(id)))),
    ]);
    return { fields, turns, attachments };
  }

  // A change may have `fields`, `turns` and `attachments` to put, the ids of those `removed`, or be `emptied`.
  async write(id, change) {
    const transaction = (await this.#database).transaction(ALL, "readwrite");
    const conversations = transaction.objectStore("conversations");
    if (change.emptied) conversations.delete(id);
    else conversations.get(id).onsuccess = ({ target }) => conversations.put({ ...target.result, ...change.fields, id });
    for (const part of PARTS) {
      const records = transaction.objectStore(part);
      if (change.emptied) records.delete(partsOf(id));
      for (const gone of change.removed ?? []) records.delete([id, gone]);
      for (const record of change[part] ?? []) records.put({ ...record, conversation: id });
    }
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    this.#channel.postMessage({ id, change });
  }

  async erase() {
    (await this.#database.catch(() => null))?.close();
    await result(indexedDB.deleteDatabase(this.#name));
  }
}
