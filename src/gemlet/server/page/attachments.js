// Images wait for the next message. Documents go to the server at once, and stay until they are removed.
import { events, request } from "./api.js";
import { byId, el } from "./dom.js";

export class Attachments {
  images = [];
  documents = [];
  #arriving = new Set();
  #reading = null;
  #finished = null;
  #history = []; // the questions about these documents, with their answers
  #report;
  #model;

  // `model` gives the name of the model that is chosen.
  constructor(report, model) {
    this.#report = report;
    this.#model = model;
  }

  get #subject() {
    return { model: this.#model(), documents: this.documents.map((entry) => entry.id) };
  }

  add(file) {
    const entry = { name: file.name, state: el("small") };
    const remove = el("button", { type: "button", ariaLabel: `Remove ${file.name}` }, ["×"]);
    remove.onclick = () => this.#remove(entry);
    entry.chip = el("li", {}, [el("span", {}, [file.name]), entry.state, remove]);
    byId("attachments").append(entry.chip);
    const arrival = (file.type.startsWith("image/") ? this.#addImage(entry, file) : this.#addDocument(entry, file))
      .catch((error) => {
        this.#remove(entry);
        this.#report(error.message);
      })
      .finally(() => this.#arriving.delete(arrival));
    this.#arriving.add(arrival);
  }

  // Whether everything that was on its way has arrived intact.
  async arrived() {
    const chips = [...byId("attachments").children];
    await Promise.all(this.#arriving);
    return chips.every((chip) => chip.isConnected);
  }

  // Waits for the reading ahead to end, since a question asked beside it would read the same text again.
  async *ask(question, thinking, signal) {
    await Promise.race([this.#finished, new Promise((resolve) => signal.addEventListener("abort", resolve))]);
    const history = this.#history;
    for await (const event of events("documents/ask", { ...this.#subject, question, history, thinking }, signal)) {
      if (event.result) history.push({ question, answer: event.result.answer });
      yield event;
    }
  }

  takeImages() {
    for (const image of this.images) image.chip.remove();
    return this.images.splice(0);
  }

  restoreImages(images) {
    this.images.push(...images);
    byId("attachments").append(...images.map((image) => image.chip));
  }

  clear() {
    this.#reading?.abort();
    byId("attachments").replaceChildren();
    this.images = [];
    this.#history = [];
    this.documents.splice(0).forEach(forget);
  }

  async #addImage(entry, file) {
    entry.url = await dataUrl(file);
    entry.chip.prepend(el("img", { src: entry.url, alt: "" }));
    if (entry.chip.isConnected) this.images.push(entry);
  }

  async #addDocument(entry, file) {
    entry.state.textContent = "opening…";
    const body = { filename: file.name, file_data: await dataUrl(file) };
    const { id, warnings } = await (await request("documents", { body })).json();
    entry.id = id;
    if (!entry.chip.isConnected) return forget(entry);
    if (warnings.length) this.#report(warnings.join(" "));
    this.documents.push(entry);
    this.#finished = this.#read();
  }

  #remove(entry) {
    entry.chip.remove();
    this.images = this.images.filter((image) => image !== entry);
    if (!this.documents.includes(entry)) return;
    this.documents = this.documents.filter((other) => other !== entry);
    this.#history = []; // or its answers would still be read
    forget(entry);
    this.#finished = this.#read();
  }

  // The model reads the documents while the user types, so that a question finds them in the prefix store.
  async #read() {
    this.#reading?.abort();
    if (!this.documents.length) return;
    const { signal } = (this.#reading = new AbortController());
    const show = (state) => this.documents.forEach((entry) => (entry.state.textContent = state));
    show("reading…");
    try {
      for await (const { progress } of events("documents/read", this.#subject, signal)) {
        const doing = progress.stage === "embedding" ? "indexing" : "reading";
        if (progress.total) show(`${doing} ${Math.floor((100 * progress.done) / progress.total)}%`);
      }
      show("ready");
    } catch (error) {
      if (signal.aborted) return;
      show("not read yet");
      this.#report(error.message);
    }
  }
}

// If this fails, the server still drops the document when it has been idle for long enough.
const forget = ({ id }) => void request(`documents/${id}`, { method: "DELETE" }).catch(() => {});

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
