// The page is made of nodes and text alone: no string is ever parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function button(label, onclick) {
  return element("button", { type: "button", onclick }, [label]);
}

export function copyButton(text) {
  const node = button("Copy", async () => {
    await navigator.clipboard.writeText(text());
    node.textContent = "Copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  node.hidden = !navigator.clipboard; // browsers offer it only on localhost and over HTTPS
  return node;
}
