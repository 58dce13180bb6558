// Copies between this machine's disk and a sandbox.
import { createReadStream } from "node:fs";
import * as fs from "node:fs/promises";
import { dirname } from "node:path";
import { run } from "./call.js";
import { hasCode, SandmeterError } from "./errors.js";
import { discard, piecesOf, read, readPiece, viaDraft, write } from "./files.js";
import { packScript, unpackScript } from "./generated/scripts.js";
import { newId } from "./ids.js";
import type { Copied, CopyOptions } from "./options.js";
import { counted, pack } from "./pack.js";
import { ignore } from "./signals.js";
import { shellPath } from "./target.js";
import type { Target } from "./target.js";
import { replace, unpack } from "./unpack.js";

/** Gives a place for a folder's archive in the sandbox. Checkpoints leave ~/.cache out. */
const newArchive = () => `.cache/.sandmeter-copy-${newId()}`;

export async function upload(target: Target, local: string, remote: string, { signal, onProgress }: CopyOptions): Promise<Copied> {
  if (!remote) throw new SandmeterError("invalid_command", "path is required");
  const stats = await fs.stat(local);
  if (!stats.isDirectory()) {
    const content = counted(createReadStream(local), { done: 0, total: stats.size, onProgress });
    const mode = stats.isFile() ? (stats.mode & 0o777).toString(8).padStart(3, "0") : undefined;
    return { files: 1, bytes: await write(target, remote, content, { mode, signal }), skipped: [] };
  }
  const { archive, copied } = await pack(local, onProgress);
  const draft = newArchive();
  try {
    await viaDraft(target, draft, piecesOf(archive), signal, (pinned) => pinned.script(unpackScript, [shellPath(draft), shellPath(remote)], signal));
  } finally {
    archive.destroy();
  }
  return copied;
}

export async function download(target: Target, remote: string, local: string, options: CopyOptions): Promise<Copied> {
  if (await isFolder(target, remote, options.signal)) return downloadFolder(target, remote, local, options);
  const tally = { done: 0, total: 0, onProgress: undefined };
  await saveFile(local, counted(read(target, remote, options), tally));
  return { files: 1, bytes: tally.done, skipped: [] };
}

async function isFolder(target: Target, path: string, signal: AbortSignal | undefined): Promise<boolean> {
  try {
    await readPiece(target, path, { length: 0 }, signal);
    return false;
  } catch (notAFile) {
    if (!hasCode(notAFile, "invalid_command")) throw notAFile;
    await run(target.link, "file_list", { ...target.fields, path }, signal).catch((error: unknown) => {
      throw hasCode(error, "invalid_command") ? notAFile : error;
    });
    return true;
  }
}

async function downloadFolder(target: Target, remote: string, local: string, options: CopyOptions): Promise<Copied> {
  const archive = newArchive();
  try {
    const { sandbox } = await target.script(packScript, [shellPath(archive), shellPath(remote)], options.signal);
    if (sandbox) target = target.expect(sandbox.identity);
    return await unpack(read(target, archive, options), local, options.signal);
  } finally {
    await discard(target, archive);
  }
}

/** Replaces a file that the caller named, so it follows a link and keeps the mode. */
async function saveFile(local: string, content: AsyncIterable<Uint8Array>): Promise<void> {
  const old = await fs.stat(local).catch(ignore);
  if (old && !old.isFile()) return fs.writeFile(local, content); // such as /dev/stdout
  const path = old ? await fs.realpath(local) : local;
  await fs.mkdir(dirname(path), { recursive: true });
  await replace(path, async (draft) => {
    await fs.writeFile(draft, content, { flag: "wx", mode: old ? 0o600 : 0o666 });
    if (old) await fs.chmod(draft, old.mode & 0o777);
  });
}
