// A tool loop and a second turn in the Vercel AI SDK, through both providers, whole and streamed.
import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const anthropic = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });
const weather = tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `12 C in ${city}` });

for (const model of [openai("default"), anthropic("default")]) {
  for (const ask of [generateText, streamText]) {
    const settings = { model, tools: { weather }, stopWhen: stepCountIs(3), maxRetries: 0 };
    const messages = [{ role: "user", content: "How is the weather?" }];
    const first = await ask({ ...settings, messages });
    messages.push(...(await first.response).messages, { role: "user", content: "Again?" });
    const text = await (await ask({ ...settings, messages })).text;
    if (!text.includes("12 C in Lima")) throw new Error(`${model.provider}: ${text}`);
    console.log(model.provider, ask.name, text);
  }
}
