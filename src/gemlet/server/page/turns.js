// How the turns of a conversation look.
import { citationList, nearestList } from "./citations.js";
import { copyButton, count, el } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

export function userTurn(text, images) {
  const pictures = images.map(({ url, name }) => el("img", { src: url, alt: name }));
  return el("article", { className: "user", ariaLabel: "You", dir: "auto" }, [...pictures, text]);
}

// Grows with each event of a chat completion, or of an answer from documents.
export class ReplyTurn {
  text = "";
  #reasoning = "";
  #facts = {};
  #frame = 0;
  #thought = el("div", { className: "markdown" });
  #fold = el("details", { hidden: true }, [el("summary", {}, ["Reasoning"]), this.#thought]);
  #body = el("div", { className: "markdown answer" });
  #notes = el("div", { className: "notes" });
  node = el("article", { className: "reply", ariaLabel: "Reply", ariaBusy: "true" }, [this.#fold, this.#body, this.#notes]);

  take({ choices, usage, timings, text, result, summary }) {
    const { delta, finish_reason } = choices?.[0] ?? {};
    this.text += delta?.content ?? text ?? "";
    this.#reasoning += delta?.reasoning_content ?? result?.reasoning ?? "";
    for (const [name, value] of Object.entries({ usage, timings, result, summary, finish_reason })) {
      if (value) this.#facts[name] = value;
    }
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  finish({ stopped, problem }) {
    this.#draw();
    const { usage, timings, result, summary, finish_reason } = this.#facts;
    const speed = timings?.completion_tokens_per_second;
    const notes = [
      stopped && "Stopped",
      (finish_reason === "length" || result?.cut) && "Cut off at the length limit",
      summary,
      usage && count(usage.completion_tokens, "token"),
      speed && `${speed.toFixed(1)} tokens/s`,
      timings && `first after ${timings.first_token_seconds.toFixed(2)} s`,
      usage && `${usage.prompt_tokens_details.cached_tokens.toLocaleString("en")} of ${count(usage.prompt_tokens, "prompt token")} cached`,
    ];
    const warn = (message) => this.#notes.before(el("p", { className: "problem", role: "alert" }, [message]));
    if (result?.working) this.#notes.before(el("p", { className: "working" }, [result.working]));
    if (result?.citations.length) this.#notes.before(citationList(result.citations));
    if (result?.found === false && result.nearest?.length) this.#notes.before(nearestList(result.nearest));
    if (result?.found && result.check.length) warn(`Left out, since no quote supports it: ${result.check.join("; ")}`);
    if (problem) warn(problem);
    this.#notes.append(el("span", {}, [notes.filter(Boolean).join(" · ")]));
    if (this.text) this.#notes.append(copyButton(() => this.text));
    this.node.ariaBusy = "false";
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#fold.hidden = !this.#reasoning.trim();
    renderMarkdown(this.#thought, this.#reasoning);
    renderMarkdown(this.#body, this.text);
  }
}
