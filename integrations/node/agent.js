// The official openai package for Node.js. Reads OPENAI_API_KEY and OPENAI_BASE_URL.
// Give it {"question": "..."} on stdin, and add --stream to stream.

import { json } from "node:stream/consumers";

import OpenAI from "openai";

const client = new OpenAI();
const getWeather = ({ city }) => "sunny";
const tools = [
  {
    type: "function",
    function: {
      name: "get_weather",
      description: "Get the weather in a city.",
      parameters: { type: "object", properties: { city: { type: "string" } } },
    },
  },
];

async function answer(question, stream) {
  const messages = [
    { role: "system", content: "Be brief." },
    { role: "user", content: question },
  ];
  const request = { model: "gpt-4o-mini", messages, tools };
  while (true) {
    const completion = stream
      ? await client.chat.completions.stream(request).finalChatCompletion()
      : await client.chat.completions.create(request);
    const reply = completion.choices[0].message;
    if (!reply.tool_calls?.length) return reply.content;
    messages.push(reply);
    for (const call of reply.tool_calls) {
      const content = getWeather(JSON.parse(call.function.arguments));
      messages.push({ role: "tool", tool_call_id: call.id, content });
    }
  }
}

const { question } = await json(process.stdin);
console.log(await answer(question, process.argv.includes("--stream")));
