import { OutputLostError } from "./errors.js";
import type { Result } from "./generated/wire.js";
import { bufferOf } from "./link.js";
import type { Link, Message } from "./link.js";
import type { OutputHandler, OutputOptions } from "./options.js";
import { Alarm, unlessAborted } from "./signals.js";

/** Output beyond this is not kept for a slow handler, but read from the stream in its turn. */
const liveBytes = 4 << 20;
/** How long output that the result has overtaken is waited for. */
const straggleMs = 50;

/** A subscription misses messages without saying so. While nothing arrives, the streams are looked at less and less often. */
export const firstLookMs = 500;
export const nextLookMs = (ms: number): number => Math.min(Math.max(firstLookMs, 1.5 * ms), 5_000);

/** One stream's handler, and how far it has come. */
interface Sink {
  readonly stream: "stdout" | "stderr";
  handler: OutputHandler | undefined;
  next: number;
  lost?: { offset: number; bytes: number };
}

export interface OutputHooks {
  /** Sees each message first, and rejects if it is not this command's. */
  admit(message: Message): Promise<unknown>;
  handlerFailed(error: unknown): void;
}

/** Turns messages, which may be missed, repeated or overlapping, into exact streams. */
export class Output {
  readonly #sinks: Sink[];
  readonly #live: Message[] = [];
  readonly #alarm = new Alarm();
  readonly #subject: string;
  #queued = 0;
  /** The sequence of the last message that was read from the stream. */
  #cursor = 0;
  #failure: { error: unknown } | undefined;

  constructor(
    private readonly link: Link,
    id: string,
    options: OutputOptions,
    private readonly signal: AbortSignal,
    private readonly hooks: OutputHooks,
  ) {
    this.#subject = `sandbox.output.${id}`;
    this.#sinks = [
      { stream: "stdout", handler: options.onStdout, next: Math.max(0, options.stdoutFrom ?? 0) },
      { stream: "stderr", handler: options.onStderr, next: Math.max(0, options.stderrFrom ?? 0) },
    ];
    if (!this.#wanted()) return;
    link.subscribe(this.#subject, signal, (message) => {
      if (this.#queued + message.data.length > liveBytes) return;
      this.#queued += message.data.length;
      this.#live.push(message);
      this.#alarm.ring();
    });
  }

  /** Passes on output until `ending` settles, and then settles as it did. */
  async relayUntil(ending: Promise<Result>, mayHaveBegun: boolean): Promise<Result> {
    const state = { over: false };
    const stop = () => {
      state.over = true;
      this.#alarm.ring();
    };
    ending.then(stop, stop);
    if (mayHaveBegun && this.#wanted()) await this.#catchUp();
    for (let interval = firstLookMs; !state.over && this.#wanted(); ) {
      if (await this.#takeLive(interval)) {
        interval = firstLookMs;
      } else {
        await this.#look();
        interval = nextLookMs(interval);
      }
    }
    return ending;
  }

  /** Passes on the rest, all of which was stored before the result. A failed command has no count of what it wrote. */
  async finish({ exec }: Result): Promise<void> {
    const short = (sink: Sink) => sink.handler !== undefined && (!exec || sink.next < exec[`${sink.stream}_bytes`]);
    while (this.#sinks.some(short)) {
      if (await this.#takeLive(straggleMs)) continue;
      await this.#catchUp();
      break;
    }
    if (!exec) return;
    for (const sink of this.#sinks.filter(short)) {
      // What the stream has dropped can be had from the result's text, if that is exact.
      const [text, size] = [exec[sink.stream], exec[`${sink.stream}_bytes`]];
      if (!exec.truncated && Buffer.byteLength(text) === size && !text.includes("\ufffd")) {
        await this.#write(sink, Buffer.from(text).subarray(sink.next));
      } else {
        skipTo(sink, size);
      }
    }
  }

  /** Throws if the handlers did not get everything. */
  check(result: Result): void {
    if (this.#failure) throw this.#failure.error;
    for (const { stream, lost } of this.#sinks) {
      if (lost) throw new OutputLostError(stream, lost.offset, lost.bytes, result);
    }
  }

  #wanted(): boolean {
    return this.#sinks.some((sink) => sink.handler);
  }

  /** Takes a message from the subscription. It resolves to false if nothing happened in that time. */
  async #takeLive(withinMs: number): Promise<boolean> {
    if (this.#live.length === 0 && !(await this.#alarm.sleep(withinMs, this.signal))) return false;
    const message = this.#live.shift();
    if (message) {
      this.#queued -= message.data.length;
      const place = this.#place(message);
      if (place && place.offset > place.sink.next) await this.#catchUp();
      await this.#take(message);
    }
    return true;
  }

  /** Gives the sink that wants a message, and where the message starts. */
  #place({ headers, data }: Message): { sink: Sink; offset: number } | undefined {
    const sink = this.#sinks.find(({ stream }) => stream === headers?.get("Sandmeter-Stream"));
    const offset = Number.parseInt(headers?.get("Sandmeter-Offset") ?? "", 10);
    return sink?.handler && offset >= 0 && offset + data.length > sink.next ? { sink, offset } : undefined;
  }

  /** Is for a message before which the stream has nothing more to give. */
  async #take(message: Message): Promise<void> {
    await this.hooks.admit(message);
    const place = this.#place(message);
    if (!place) return;
    skipTo(place.sink, place.offset);
    await this.#write(place.sink, message.data.subarray(place.sink.next - place.offset));
  }

  async #write(sink: Sink, bytes: Uint8Array): Promise<void> {
    this.signal.throwIfAborted();
    try {
      await unlessAborted(Promise.resolve(sink.handler?.(bufferOf(bytes))), this.signal);
      sink.next += bytes.length;
    } catch (error) {
      this.signal.throwIfAborted();
      sink.handler = undefined;
      this.#failure ??= { error };
      this.hooks.handlerFailed(error);
    }
  }

  /** Catches up if the newest stored message is one that we have not had. */
  async #look(): Promise<void> {
    const newest = await this.link.read("SANDBOX_OUTPUT", this.#subject, this.signal);
    if (newest) await (this.#place(newest) ? this.#catchUp() : this.#take(newest));
  }

  /** Reads all that is stored now. */
  async #catchUp(): Promise<void> {
    const newest = (await this.link.read("SANDBOX_OUTPUT", this.#subject, this.signal))?.seq ?? 0;
    if (newest < this.#cursor) this.#cursor = 0; // the stream was made again
    while (this.#cursor < newest && this.#wanted()) {
      const message = await this.link.read("SANDBOX_OUTPUT", this.#subject, this.signal, this.#cursor + 1);
      if (!message) return;
      this.#cursor = message.seq;
      await this.#take(message);
    }
  }
}

function skipTo(sink: Sink, offset: number): void {
  if (offset <= sink.next) return;
  sink.lost ??= { offset: sink.next, bytes: 0 };
  sink.lost.bytes += offset - sink.next;
  sink.next = offset;
}
