// A value in the browser's storage. Where that is blocked, it is simply not remembered.

export function stored(storage, name) {
  return {
    get() {
      try {
        return window[storage].getItem(name) ?? "";
      } catch {
        return "";
      }
    },
    set(value) {
      try {
        if (value) window[storage].setItem(name, value);
        else window[storage].removeItem(name);
      } catch {
        // As above.
      }
    },
  };
}
