// Builds elements. A string only ever becomes a text node, so no user's or model's text is markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

export const field = (label, control) => make("label", { className: "field" }, label, control);

export const notice = (text, isBad) => make("p", { className: isBad ? "notice bad" : "notice" }, text);

// Writing the same text again would have a screen reader say it again.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Keeps what is selected, and leaves an open menu alone unless its options have changed.
export function setOptions(select, values, labelOf = String) {
  if (JSON.stringify([...select.options].map((it) => it.value)) === JSON.stringify(values)) return;
  const chosen = select.value;
  select.replaceChildren(...values.map((value) => new Option(labelOf(value), value)));
  if (values.includes(chosen)) select.value = chosen;
}

// Radio buttons, so that the arrow keys move among them.
export function setTabs(group, titles) {
  const tab = (value, index) =>
    make("label", {}, make("input", { type: "radio", name: group.id, value, checked: !index }), value);
  group.replaceChildren(...titles.map(tab));
}

export const chosenTab = (group) => group.querySelector(":checked").value;

// JSON whose large whole numbers, such as seeds, keep their digits when they are written again.
export const exactly = (json) =>
  JSON.parse(json, (_, value, { source } = {}) => (/^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value));
