// Put before a page's own script. It gathers errors, and gives a test's steps a user's hands and eyes.
const probe = {
  errors: [],
  seen: {},

  text(selector) {
    const shown = [...document.querySelectorAll(selector)].filter((node) => node.offsetHeight > 0);
    return shown.map((node) => node.innerText).join("\n");
  },

  // Sends the event to whatever is on top at that share of the node's width and height.
  send(type, node, x = 0.5, y = 0.5, options = {}) {
    node.scrollIntoView({ block: "nearest" });
    const box = node.getBoundingClientRect();
    const at = { clientX: box.left + x * box.width, clientY: box.top + y * box.height };
    const Kind = type === "wheel" ? WheelEvent : PointerEvent;
    document.elementFromPoint(at.clientX, at.clientY).dispatchEvent(new Kind(type, { ...at, bubbles: true, ...options }));
  },

  hover(node, x, y) {
    this.send("pointermove", node, x, y);
    return this.text("#tooltip");
  },

  // Leaves the findings as the document's only content.
  run(steps) {
    addEventListener("load", () => {
      try {
        steps(this.seen);
      } catch (error) {
        this.errors.push(error.stack);
      }
      for (let timer = setTimeout(() => {}); timer > 0; timer--) clearTimeout(timer); // they would find no page
      const planted = document.querySelectorAll("u").length;
      const json = JSON.stringify({ ...this.seen, errors: this.errors, title: this.text("h1"), planted });
      const escape = (c) => `\\u00${c.charCodeAt(0).toString(16)}`;
      document.documentElement.textContent = `FINDINGS${json.replace(/[<>&]/g, escape)}FINDINGS`;
    });
  },
};
addEventListener("error", (event) => probe.errors.push(event.message));
