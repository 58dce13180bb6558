import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs/promises";
import { describe, test } from "node:test";
import { open, scratch, shell } from "./setup.js";

const piece = 512 << 10;
const local = (cwd: string, line: string) => execFileSync("bash", ["-ec", line], { cwd, encoding: "utf8" });
/** Prints all that a copy must keep. */
const describeTree = String.raw`find . -mindepth 1 \( -type f -printf '%p %m %Ts %s\n' -o -printf '%p %y %l\n' \) | LC_ALL=C sort; cksum big`;

describe("files", { concurrency: 3 }, () => {
  test("files of any size go both ways", async (t) => {
    const [{ session }, folder] = [await open(t, { provider: "e2b" }), await scratch(t)];
    const name = "-it's $(a) 文\n";
    for (const size of [5 * piece + 1, piece, 1, 0]) {
      const content = randomBytes(size);
      await fs.writeFile(`${folder}/up`, content, { mode: 0o750 });
      assert.equal((await session.upload(`${folder}/up`, `new dir/${name}`)).bytes, size);
      assert.equal((await session.download(`new dir/${name}`, `${folder}/in/down`)).bytes, size);
      assert.ok(content.equals(await fs.readFile(`${folder}/in/down`)));
    }
    assert.deepEqual((await session.list("new dir")).files.map((file) => file.name), [name]);
    assert.equal(await shell(session, "stat -c %a new*/*"), "750\n");
    await session.remove("new dir");
    await assert.rejects(session.download("new dir", `${folder}/up`), { code: "not_found" });
    await assert.rejects(session.upload(`${folder}/absent`, "f"), { code: "ENOENT" });
    assert.match(Buffer.from(await session.readFile("/proc/self/status")).toString(), /^Name:/);
    await session.writeFile("text", "héllo");
    assert.deepEqual(await session.readAt("text", 3, 2), { content: Buffer.from("ll"), size: 6 });
  });

  test("an upload that fails changes nothing", async (t) => {
    const { session } = await open(t);
    await session.writeFile("d/f", "old\n");
    const stop = new AbortController();
    async function* source(then: () => Promise<void>) {
      yield randomBytes(2 * piece + 1);
      await then();
    }
    await assert.rejects(session.writeFile("d/f", source(() => Promise.reject(new Error("unreadable")))), /unreadable/);
    const hang = () => new Promise<void>(() => stop.abort(new Error("enough")));
    await assert.rejects(session.writeFile("d/f", source(hang), { signal: stop.signal }), /enough/);
    assert.equal(await shell(session, "cd d; cat f; ls -A"), "old\nf\n");
  });

  test("a growing file gives the bytes first seen, and a shrinking one an error", async (t) => {
    const { session } = await open(t);
    await shell(session, "head -c 3200K /dev/zero >log");
    const readWhile = async (change: string) => {
      let size = 0;
      for await (const bytes of session.readStream("log")) {
        if (size === 0) await shell(session, change);
        size += bytes.length;
      }
      return size;
    };
    assert.equal(await readWhile("head -c 1M /dev/urandom >>log"), 3200 << 10);
    await assert.rejects(readWhile("truncate -s 600K log"), { code: "file_changed" });
  });

  test("a folder goes both ways", async (t) => {
    const [{ session }, source, back] = [await open(t), await scratch(t), await scratch(t)];
    local(source, String.raw`umask 022; mkdir -p a/b empty; head -c 1200K /dev/urandom >big; echo x >a/b/run; chmod 700 a/b/run; touch -d 2020-01-02 a/b/run
      touch ./-rf $'café\n' $'caf\xe9' ${"n".repeat(200)}; ln -s ../big a/link; ln -s nowhere dangling; mkfifo pipe`);
    let progress: number[] = [];
    const up = await session.upload(source, "~/-it's here/x", { onProgress: (...figures) => (progress = figures) });
    assert.deepEqual({ ...up, skipped: up.skipped.sort(), progress }, { files: 5, bytes: 1228802, skipped: ["caf\ufffd", "pipe"], progress: [1228802, 1228802] });
    const want = local(source, String.raw`rm pipe $'caf\xe9'; ${describeTree}`);
    assert.equal(await shell(session, `cd ./-it*/x; ${describeTree}`), want);
    assert.deepEqual(await session.download("-it's here/x", back), { files: 5, bytes: 1228802, skipped: [] });
    assert.equal(local(back, describeTree), want);
    assert.equal(await shell(session, "ls -A .cache"), "");

    const stop = new AbortController();
    await assert.rejects(session.upload(source, "again", { signal: stop.signal, onProgress: () => stop.abort(new Error("enough")) }), /enough/);
    await assert.rejects(session.upload(source, "-it's here/x/big"), { code: "invalid_command" });
    await assert.rejects(session.upload(source, "again", { onProgress: () => local(source, ": >big") }), { code: "file_changed" });
    assert.equal(await shell(session, "ls -A . .cache"), ".:\n-it's here\n.cache\n\n.cache:\n");
  });

  test("a download stays in its folder, whatever archive the sandbox makes", async (t) => {
    const { session } = await open(t);
    // The sandbox's tar is a function that its profile defines, and that gives a prepared archive.
    await session.writeFile(".bash_profile", "tar() { cat ~/prepared.tar; }; export -f tar\n");
    await session.writeFile("prepare.py", `import json, sys, tarfile
with tarfile.open("prepared.tar", "w") as archive:
    for kind, name, target in json.load(sys.stdin):
        entry = tarfile.TarInfo(name)
        entry.type, entry.linkname, entry.mode = kind.encode(), target, 0o6755
        archive.addfile(entry)
`);
    const file = (name: string) => ["0", name, ""];
    const hard = (name: string, target: string) => ["1", name, target];
    const link = (name: string, target: string) => ["2", name, target];
    const parent = await scratch(t);
    const cases: [string[][], string[] | "refused"][] = [
      [[file("a/../../keep")], "refused"],
      [[file(`${parent}/keep`)], "refused"],
      [[link(".", "a")], "refused"],
      [[file("to-parent/keep")], "refused"],
      [[link("a", "."), link("a/b", "../keep")], "refused"],
      [[file("to-keep"), file("same-as-keep"), hard("again", "to-keep")], []],
      [[link("a", parent), link("b", ".."), file("b/keep"), link("d/up", ".."), link("c", "d/up/../keep")], ["a", "b", "c"]],
      [[hard("a", "../keep"), hard("b", "to-keep"), file("d/f"), link("d/f", "../keep"), hard("c", "d/f"), ["6", "pipe", ""]], ["a", "b", "c", "pipe"]],
    ];
    for (const [entries, want] of cases) {
      local(parent, "rm -rf folder; mkdir folder; echo old >keep; ln keep folder/same-as-keep; ln -s $PWD/keep folder/to-keep; ln -s $PWD folder/to-parent");
      await session.exec("python3 prepare.py", { stdin: JSON.stringify(entries) });
      const download = session.download(".", `${parent}/folder`);
      if (want === "refused") await assert.rejects(download, { code: "unsafe_archive" });
      else assert.deepEqual((await download).skipped, want);
      assert.equal(local(parent, "cat keep; ls -A; find . -type f -perm /6000"), "old\nfolder\nkeep\n");
    }
  });
});
