// Files of any size, in the pieces that the file commands take.
import { having, run } from "./call.js";
import { hasCode, SandmeterError } from "./errors.js";
import { replaceScript } from "./generated/scripts.js";
import type { Result } from "./generated/wire.js";
import { newId } from "./ids.js";
import { bufferOf } from "./link.js";
import type { Content, CopyOptions, WriteOptions } from "./options.js";
import { ignore, Scope, sleep, unlessAborted } from "./signals.js";
import { shellPath } from "./target.js";
import type { Target } from "./target.js";

const piece = 512 << 10;
/** How many pieces are on their way at once. It bounds a transfer's memory. */
const inFlight = 4;
/** Bounds the tries at a piece, each under a new ID. */
const pieceTries = 4;
const cleanUpMs = 30_000;

/** Is for a command that does no harm if it runs twice. */
async function persist(signal: AbortSignal | undefined, send: () => Promise<Result>): Promise<Result> {
  for (let tries = 1; ; tries++) {
    try {
      return await send();
    } catch (error) {
      if (tries === pieceTries || !hasCode(error, "outcome_unknown", "limit_exceeded")) throw error;
    }
    await sleep(200 * tries, signal);
  }
}

/** Lets a promise wait its turn in a queue without its failure counting as unhandled. */
function queued<T>(promise: Promise<T>): Promise<T> {
  promise.catch(ignore);
  return promise;
}

export async function readPiece(target: Target, path: string, range: { offset?: number; length?: number }, signal: AbortSignal | undefined) {
  const result = await persist(signal, () => run(target.link, "file_read", { ...target.fields, path, ...range }, signal));
  const { file, sandbox } = having(result, "file", "sandbox");
  return { content: Buffer.from(file.content_base64 ?? "", "base64"), size: file.size, identity: sandbox.identity };
}

/** Gives a file, all from one sandbox. Of one that is growing, it gives as much as was there at first. */
export async function* read(target: Target, path: string, { signal, onProgress }: CopyOptions): AsyncGenerator<Buffer, void> {
  const life = new Scope(signal);
  try {
    const first = await readPiece(target, path, {}, life.signal);
    const pinned = target.expect(first.identity);
    const ahead: ReturnType<typeof readPiece>[] = [];
    const { size } = first;
    for (let content = first.content, done = 0, asked = piece; ; ) {
      done += content.length;
      // A file under /proc has content but no size, and ends with its first short piece.
      const last = content.length < piece || (size > 0 && done >= size);
      for (; !last && ahead.length < inFlight && (asked < size || asked === done); asked += piece) {
        ahead.push(queued(readPiece(pinned, path, { offset: asked }, life.signal)));
      }
      yield content;
      onProgress?.(done, Math.max(done, size));
      const next = last ? undefined : await ahead.shift();
      if (!next) return;
      const want = size > 0 ? Math.min(piece, size - done) : next.content.length;
      if (next.size < size || next.content.length < want) throw new SandmeterError("file_changed", `${path} shrank while it was being read`);
      content = next.content.subarray(0, want);
    }
  } finally {
    life.end();
  }
}

/** Cuts content into whole pieces, and then one that is shorter and may be empty. */
export async function* piecesOf(content: Content): AsyncGenerator<Buffer, void> {
  let [buffer, filled] = [Buffer.allocUnsafe(piece), 0];
  for await (const chunk of typeof content === "string" || content instanceof Uint8Array ? [content] : content) {
    for (let rest = bufferOf(chunk); rest.length > 0; ) {
      const copied = rest.copy(buffer, filled);
      [rest, filled] = [rest.subarray(copied), filled + copied];
      if (filled < piece) continue;
      yield buffer;
      [buffer, filled] = [Buffer.allocUnsafe(piece), 0];
    }
  }
  yield buffer.subarray(0, filled);
}

/** Replaces a file in one step or not at all, and gives its size. From 512 KiB on, it goes through a hidden draft beside the file. */
export async function write(target: Target, path: string, content: Content, { mode, signal }: WriteOptions): Promise<number> {
  const pieces = piecesOf(content);
  try {
    const first = (await unlessAborted(pieces.next(), signal)).value ?? Buffer.alloc(0);
    if (first.length < piece) {
      await run(target.link, "file_write", { ...target.fields, path, content_base64: first.toString("base64"), mode }, signal);
      return first.length;
    }
    if (/(^|\/)\.{0,2}$|^~$|\0/.test(path)) throw new SandmeterError("invalid_command", "path must name a file");
    if (mode !== undefined && (typeof mode !== "string" || !/^[0-7]{1,4}$/.test(mode))) {
      throw new SandmeterError("invalid_command", 'mode must be up to four octal digits, such as "755"');
    }
    const draft = `${path.slice(0, path.lastIndexOf("/") + 1)}.sandmeter-upload-${newId()}`;
    const all = (async function* () {
      yield first;
      yield* pieces;
    })();
    return await viaDraft(target, draft, all, signal, (pinned, size) =>
      pinned.script(replaceScript, [shellPath(draft), shellPath(path), String(size), mode ?? ""], signal),
    );
  } finally {
    pieces.return().catch(ignore); // closes the source, whenever it next stirs
  }
}

/** Writes pieces to a new file, and calls `use` with a target that is held to that file's sandbox. After any failure it removes the file. */
export async function viaDraft(
  target: Target,
  path: string,
  pieces: AsyncGenerator<Buffer, void>,
  signal: AbortSignal | undefined,
  use: (pinned: Target, size: number) => Promise<unknown>,
): Promise<number> {
  // Pieces on their way outlive the signal: one that landed after the draft's removal would bring it back.
  const life = new Scope();
  const writes: Promise<Result>[] = [];
  let size = 0;
  try {
    for (;;) {
      const { value: content } = await unlessAborted(pieces.next(), signal);
      if (!content?.length) break;
      const command = { ...target.fields, path, content_base64: content.toString("base64"), offset: size };
      const written = queued(persist(life.signal, () => run(target.link, "file_write", command, life.signal)));
      writes.push(written);
      if (size === 0) target = target.expect(having(await unlessAborted(written, signal), "sandbox").sandbox.identity);
      size += content.length;
      if (writes.length < inFlight) continue;
      await unlessAborted(Promise.all(writes.slice(0, 1)), signal);
      void writes.shift();
    }
    await unlessAborted(Promise.all(writes), signal);
    await use(target, size);
    return size;
  } catch (error) {
    pieces.return().catch(ignore);
    await unlessAborted(Promise.allSettled(writes), AbortSignal.timeout(cleanUpMs)).catch(ignore);
    if (writes.length > 0) await discard(target, path);
    throw error;
  } finally {
    life.end();
  }
}

/** Removes a draft. At worst a hidden file stays. */
export async function discard(target: Target, path: string): Promise<void> {
  await run(target.link, "file_remove", { ...target.fields, path }, AbortSignal.timeout(cleanUpMs)).catch(ignore);
}
