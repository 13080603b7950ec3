// The API key: asked for when the server refuses a request, and kept until the tab closes.
import { byId } from "./dom.js";

const NAME = "gemlet-key";
let asking = null;

export const storedKey = () => sessionStorage.getItem(NAME);

// Resolves to whether a key was given. Requests that are refused together share one dialog.
export function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-note").textContent = storedKey()
      ? "The server refused that key. Try another."
      : "Enter the key that the server was started with. It is kept in this tab only.";
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem(NAME, byId("key").value.trim());
      byId("key").value = "";
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return asking;
}
