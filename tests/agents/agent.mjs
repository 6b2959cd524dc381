// A small coding agent on the Vercel AI SDK. The SDK sends its earlier replies back as references.
import { readFile, writeFile } from "node:fs/promises";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const tools = {
  read: tool({
    description: "Reads a file.",
    inputSchema: z.object({ path: z.string() }),
    execute: ({ path }) => readFile(path, "utf8"),
  }),
  edit: tool({
    description: "Replaces a text in a file.",
    inputSchema: z.object({ path: z.string(), old: z.string(), replacement: z.string() }),
    execute: async ({ path, old, replacement }) => {
      await writeFile(path, (await readFile(path, "utf8")).replace(old, replacement));
      return "Edited.";
    },
  }),
};

const result = streamText({ model: openai("evoke"), prompt: process.argv[2], tools, stopWhen: stepCountIs(100) });
console.log(await result.text);
