// Writes a local folder as a gzipped tar archive. Links are kept as links, and never followed.
import { isUtf8 } from "node:buffer";
import { createReadStream } from "node:fs";
import type { Stats } from "node:fs";
import * as fs from "node:fs/promises";
import { join } from "node:path";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { createGzip } from "node:zlib";
import tar from "tar-stream";
import type { Pack } from "tar-stream";
import { SandmeterError } from "./errors.js";
import type { Copied, CopyOptions } from "./options.js";
import { ignore } from "./signals.js";

interface Entry {
  name: string;
  stats: Stats;
}

interface Tally {
  done: number;
  total: number;
  onProgress: CopyOptions["onProgress"];
}

/** Passes chunks on, and reports them as progress. */
export async function* counted(chunks: AsyncIterable<Uint8Array>, tally: Tally): AsyncGenerator<Uint8Array, void> {
  for await (const chunk of chunks) {
    tally.done += chunk.length;
    tally.onProgress?.(tally.done, Math.max(tally.done, tally.total));
    yield chunk;
  }
}

/** The folder is listed first, so one that cannot be read is found before anything is sent. */
export async function pack(folder: string, onProgress: CopyOptions["onProgress"]): Promise<{ archive: Readable; copied: Copied }> {
  const copied: Copied = { files: 0, bytes: 0, skipped: [] };
  const entries: Entry[] = [];
  await list(folder, "", entries, copied);

  const [packer, archive] = [tar.pack(), createGzip({ level: 1 })];
  pipeline(Readable.from(packer), archive).catch(() => packer.destroy());
  const fill = async () => {
    const tally = { done: 0, total: copied.bytes, onProgress };
    for (const entry of entries) await add(packer, join(folder, entry.name), entry, tally);
    packer.finalize();
  };
  fill().catch((error: unknown) => archive.destroy(error as Error));
  return { archive, copied };
}

async function list(folder: string, prefix: string, entries: Entry[], copied: Copied): Promise<void> {
  for (const bytes of await fs.readdir(join(folder, prefix), { encoding: "buffer" })) {
    const name = prefix + bytes.toString();
    const stats = isUtf8(bytes) ? await fs.lstat(join(folder, name)) : undefined;
    if (stats?.isFile() || stats?.isDirectory() || stats?.isSymbolicLink()) entries.push({ name, stats });
    else copied.skipped.push(name);
    if (stats?.isDirectory()) await list(folder, `${name}/`, entries, copied);
    if (stats?.isFile()) [copied.files, copied.bytes] = [copied.files + 1, copied.bytes + stats.size];
  }
}

async function add(packer: Pack, path: string, { name, stats }: Entry, tally: Tally): Promise<void> {
  const header = { name, mode: stats.mode & 0o777, mtime: stats.mtime };
  if (stats.isDirectory()) return void packer.entry({ ...header, type: "directory" }).on("error", ignore);
  if (stats.isSymbolicLink()) return void packer.entry({ ...header, type: "symlink", linkname: await fs.readlink(path) }).on("error", ignore);

  const content = async function* () {
    const before = tally.done;
    if (stats.size > 0) yield* counted(createReadStream(path, { end: stats.size - 1 }), tally);
    if (tally.done - before < stats.size) throw new SandmeterError("file_changed", `${path} shrank while it was being read`);
  };
  await pipeline(Readable.from(content()), packer.entry({ ...header, size: stats.size }) as unknown as NodeJS.WritableStream);
}
