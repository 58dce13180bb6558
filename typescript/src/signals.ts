import { setMaxListeners } from "node:events";

/** Is aborted when any of its parents is. Unlike `AbortSignal.any` on Node 20, it leaves nothing on them once it has ended. */
export class Scope {
  readonly #controller = new AbortController();
  readonly signal: AbortSignal = this.#controller.signal;

  constructor(...parents: (AbortSignal | undefined)[]) {
    setMaxListeners(0, this.signal);
    for (const parent of parents) {
      const stop = onAbort(parent, () => this.end(parent?.reason));
      onAbort(this.signal, stop);
    }
  }

  end(reason: unknown = new Error("the call is over")): void {
    this.#controller.abort(reason);
  }
}

/** Calls back when the signal is aborted, or now if it has been. It gives the function that stops listening. */
export function onAbort(signal: AbortSignal | undefined, callback: () => void): () => void {
  if (signal?.aborted) callback();
  else signal?.addEventListener("abort", callback, { once: true });
  return () => signal?.removeEventListener("abort", callback);
}

/** Settles as `work` does, or rejects with the signal's reason if that comes first. */
export async function unlessAborted<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  let stop: (() => void) | undefined;
  try {
    return await new Promise<T>((resolve, reject) => {
      stop = onAbort(signal, () => reject(signal?.reason as Error));
      work.then(resolve, reject);
    });
  } finally {
    stop?.();
  }
}

/** A sleep that something else can cut short. */
export class Alarm {
  #ring: (() => void) | undefined;

  ring(): void {
    this.#ring?.();
  }

  /** Resolves to true if it was rung, and to false if the time ran out. */
  async sleep(ms: number, signal: AbortSignal | undefined): Promise<boolean> {
    let timer: NodeJS.Timeout | undefined;
    const woken = new Promise<boolean>((resolve) => {
      this.#ring = () => resolve(true);
      timer = setTimeout(resolve, Math.max(ms, 0), false);
    });
    try {
      return await unlessAborted(woken, signal);
    } finally {
      clearTimeout(timer);
    }
  }
}

/** Rejects with the signal's own reason, where that of node:timers wraps it. */
export async function sleep(ms: number, signal: AbortSignal | undefined): Promise<void> {
  await new Alarm().sleep(ms, signal);
}

/** For a promise whose failure is dealt with elsewhere, or does not matter. */
export function ignore(): void {}
