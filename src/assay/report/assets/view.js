// What the reader has chosen, kept in the history entry so that Back and Reload show it again.
// The controls have autocomplete="off": the browser would restore them without telling the charts.
const view = { ...history.state };

function remember(choices) {
  Object.assign(view, choices);
  history.replaceState(view, "");
}

// A link within the page makes a new entry, and going back along one changes no choice.
addEventListener("popstate", () => remember({}));

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

addEventListener("beforeprint", () => {
  const closed = [...document.querySelectorAll("details:not([open])")];
  for (const details of closed) details.open = true;
  addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
});
