// How one message looks. A message is {role, content, pictures?, reasoning?, summary?, error?}.

import { button, copyButton, element } from "./dom.js";
import { Markdown } from "./markdown.js";

export const BLIND = "This model reads only text. It sees a note in place of each picture.";

const note = (text, kind = "") => element("p", { className: `note ${kind}` }, [text ?? ""]);
const actions = (...children) => element("div", { className: "row actions" }, children);

export const picture = (src) => element("img", { src, alt: "Attached picture" });

/** Enter submits; with Shift, in an input method or on a touch screen it does what it always does. */
export function onEnter(field, submit) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    submit();
  });
}

export function userView(message, resend) {
  const node = element("article", { className: "user" });
  const show = () =>
    node.replaceChildren(
      element("div", { className: "pictures" }, message.pictures.map(picture)),
      element("div", { className: "bubble" }, [message.content]),
      note(message.summary),
      actions(button("Edit", edit)),
    );
  const edit = () => {
    const field = element("textarea", { value: message.content, ariaLabel: "Edited message" });
    const save = () => (field.value.trim() || message.pictures.length) && resend(field.value);
    onEnter(field, save);
    node.replaceChildren(field, actions(button("Cancel", show), button("Save and send", save)));
    field.focus();
  };
  show();
  return node;
}

/** Gives the node, and a function that brings it up to date with the message as that grows. */
export function assistantView(message, regenerate) {
  const [reasoning, content, error, summary] = [new Markdown(), new Markdown(), note("", "error"), note()];
  const fold = element("details", {}, [element("summary", {}, ["Reasoning"]), reasoning.node]);
  const footer = actions(copyButton(() => message.content), button("Regenerate", regenerate), summary);
  let shown = { reasoning: "", content: "" };
  const update = () => {
    reasoning.append(message.reasoning.slice(shown.reasoning.length));
    content.append(message.content.slice(shown.content.length));
    shown = { ...message };
    fold.hidden = !message.reasoning.trim();
    error.textContent = message.error ?? "";
    summary.textContent = message.summary ?? "";
  };
  update();
  return [element("article", { className: "assistant" }, [fold, content.node, error, footer]), update];
}
