// A PDF, one page at a time, as the server draws it. A quote's boxes are laid over the picture.
import { request } from "./api.js";
import { byId, el } from "./dom.js";
import { t } from "./language.js";

const ZOOMS = [0.5, 0.75, 1, 1.5, 2, 3, 4]; // times the panel's width
const MOST_WIDTH = 3000; // the server's limit, in pixels

export async function showPages(view, file, citation, signal) {
  const { pages } = await file.pdf(signal);
  signal.throwIfAborted();
  const [input, boxes] = [byId("page-number"), citation.boxes ?? []];
  let [number, zoom, drawing] = [citation.page ?? 1, ZOOMS.indexOf(1), null];

  // Its own `page` and `scale`, since the user may have gone on by the time that the picture arrives.
  async function draw(page, scale) {
    const width = Math.min(MOST_WIDTH, Math.ceil(view.clientWidth * scale * Math.max(devicePixelRatio, 1.5)));
    const get = ({ id }) => request(`documents/pdfs/${id}/${page}?width=${width}`, { signal });
    const response = await get(await file.pdf(signal)).catch(async (error) => {
      if (error.code !== "document_not_found") throw error;
      return get(await file.pdf(signal, true));
    });
    const image = el("img", { src: URL.createObjectURL(await response.blob()), alt: t("Page {page} of {pages}", { page, pages }) });
    await image.decode().finally(() => URL.revokeObjectURL(image.src));
    signal.throwIfAborted();
    const marks = boxes.filter((box) => box.page === page).map(highlight);
    const sheet = el("div", { className: "sheet" }, [image, ...marks]);
    sheet.style.width = `${100 * scale}%`;
    const onlyZoomed = view.querySelector("img")?.alt === image.alt;
    const share = onlyZoomed ? view.scrollTop / view.scrollHeight : 0;
    view.replaceChildren(sheet);
    view.scrollTop = share * view.scrollHeight;
    marks[0]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  // One page is drawn at a time, so those that the user skips past are never asked for.
  async function go(page, step = zoom) {
    number = Math.min(Math.max(Math.round(page) || number, 1), pages);
    zoom = Math.min(Math.max(step, 0), ZOOMS.length - 1);
    input.value = number;
    byId("zoom").textContent = `${100 * ZOOMS[zoom]}%`;
    drawing ??= catchUp().finally(() => (drawing = null));
    await drawing;
  }

  async function catchUp() {
    for (let drawn = null; drawn !== `${number} ${zoom}`; ) {
      drawn = `${number} ${zoom}`;
      await draw(number, ZOOMS[zoom]);
    }
  }

  const fail = ({ message }) => signal.aborted || view.replaceChildren(el("p", { className: "caution", role: "alert" }, [message]));
  const turn = (page, step) => go(page, step).catch(fail);
  input.max = pages;
  input.onchange = () => turn(input.valueAsNumber);
  byId("page-count").textContent = `/ ${pages}`;
  byId("page-back").onclick = () => turn(number - 1);
  byId("page-on").onclick = () => turn(number + 1);
  byId("zoom-out").onclick = () => turn(number, zoom - 1);
  byId("zoom-in").onclick = () => turn(number, zoom + 1);
  await go(number);
  byId("pager").hidden = false;
}

function highlight({ left, top, right, bottom }) {
  const mark = el("mark", { ariaHidden: "true" });
  mark.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
  return mark;
}
