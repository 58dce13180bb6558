// Writes out an archive that a sandbox made, and believes nothing in it.
import * as fs from "node:fs/promises";
import { dirname, isAbsolute, join, normalize, sep } from "node:path";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { createGunzip } from "node:zlib";
import tar from "tar-stream";
import type { Header } from "tar-stream";
import { SandmeterError } from "./errors.js";
import { newId } from "./ids.js";
import type { Copied } from "./options.js";
import { ignore } from "./signals.js";

export async function unpack(archive: AsyncIterable<Uint8Array>, folder: string, signal: AbortSignal | undefined): Promise<Copied> {
  await fs.mkdir(folder, { recursive: true });
  const unpacker = new Unpacker(await fs.realpath(folder));
  const entries = tar.extract();
  const fed = pipeline(Readable.from(archive), createGunzip(), entries as unknown as NodeJS.WritableStream, signal ? { signal } : {});
  fed.catch(ignore); // the loop gets the same error
  for await (const entry of entries) {
    await unpacker.add(entry.header, entry as AsyncIterable<Uint8Array>);
    entry.resume();
  }
  await fed;
  return unpacker.copied;
}

class Unpacker {
  readonly copied: Copied = { files: 0, bytes: 0, skipped: [] };
  /** These are known to be folders and not links. That stays true, since nothing here replaces a folder. */
  readonly #folders = new Set(["."]);
  /** The files that this archive has written, and so the only ones that a hard link may name. */
  readonly #files = new Set<string>();

  constructor(private readonly root: string) {}

  async add(header: Header, content: AsyncIterable<Uint8Array>): Promise<void> {
    if (!isLocal(header.name)) throw unsafe(header.name, "leads out of the folder");
    const name = clean(header.name);
    // Bytes that are not UTF-8 have been replaced by now, so two such names could be one.
    if (name.includes("\ufffd")) return void this.copied.skipped.push(name);
    const [path, mode] = [join(this.root, name), header.mode & 0o777];
    if (header.type === "directory") return this.#makeFolder(name, mode);
    if (name === ".") throw unsafe(header.name, "would replace the folder itself");
    await this.#makeFolder(dirname(name), 0o777);

    const target = header.linkname || "";
    if (header.type === "file") {
      await replace(path, async (draft) => {
        await fs.writeFile(draft, content, { flag: "wx", mode });
        await fs.utimes(draft, header.mtime, header.mtime);
      });
      this.#wrote(name, header.size);
    } else if (header.type === "link" && this.#files.has(clean(target))) {
      const original = join(this.root, clean(target));
      // Where case is ignored, a link under another spelling may have taken the file's place.
      if (!(await fs.lstat(original)).isFile()) throw unsafe(name, "is a hard link to something that is not a file");
      await replace(path, (draft) => fs.link(original, draft));
      this.#wrote(name, 0);
    } else if (header.type === "symlink" && staysInside(name, target)) {
      this.#files.delete(name);
      await replace(path, (draft) => fs.symlink(target, draft));
    } else {
      this.copied.skipped.push(name);
    }
  }

  #wrote(name: string, size: number): void {
    this.#files.add(name);
    this.copied.files++;
    this.copied.bytes += size;
  }

  /** Makes a folder and its parents, and refuses a link in the place of any. Its owner can always write to it. */
  async #makeFolder(name: string, mode: number): Promise<void> {
    if (this.#folders.has(name)) return;
    await this.#makeFolder(dirname(name), 0o777);
    const path = join(this.root, name);
    const there = await fs.lstat(path).catch(ignore);
    if (!there) await fs.mkdir(path, mode | 0o700);
    else if (!there.isDirectory()) throw unsafe(name, "is a file or a link here, and not a folder");
    this.#folders.add(name);
  }
}

function unsafe(name: string, why: string): SandmeterError {
  return new SandmeterError("unsafe_archive", `${JSON.stringify(name.slice(0, 200))} ${why}`);
}

/** Normalises a path, and drops the separator that ends a folder's. */
function clean(name: string): string {
  const path = normalize(name);
  return path.endsWith(sep) ? path.slice(0, -1) : path;
}

function isRooted(name: string): boolean {
  return isAbsolute(name) || (sep === "\\" && name.includes(":"));
}

function isLocal(name: string): boolean {
  return name !== "" && !isRooted(name) && normalize(name).split(sep)[0] !== "..";
}

/**
 * Tells whether a link cannot lead out of the folder. It allows ".." only at the start of the
 * target, where it climbs real folders: in "a/..", a may be a link, whose parent could be anywhere.
 */
function staysInside(name: string, target: string): boolean {
  const steps = target.replaceAll(sep, "/").split("/");
  while (steps[0] === ".." || steps[0] === ".") steps.shift();
  return target !== "" && !isRooted(target) && !steps.includes("..") && isLocal(join(dirname(name), target));
}

/** Has `create` make something under a hidden name, and renames that. So `path` changes in one step, and whatever it was linked to is left alone. */
export async function replace(path: string, create: (draft: string) => Promise<void>): Promise<void> {
  const draft = join(dirname(path), `.sandmeter-download-${newId()}`);
  try {
    await create(draft);
    await fs.rename(draft, path);
  } finally {
    await fs.unlink(draft).catch(ignore); // it is gone unless something failed
  }
}
