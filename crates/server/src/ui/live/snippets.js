// A request as a command or a program. Each takes the key from the variable API_KEY, never from the page.

import { FILE } from "./forms.js";
import { isBareFile, isNative, mediaTypeOf, pathOf, piecesOf } from "./request.js";

const BASE = new URL(".", location.href).href.slice(0, -1);
const KEY = 'os.environ["API_KEY"]';
// The parameters that the openai package has a keyword for, and those that go in its `extra_body`.
const OPENAI_NAMES = { max_new_tokens: "max_tokens", temperature: "temperature", top_p: "top_p", seed: "seed", stop: "stop" };
const OPENAI_EXTRAS = ["repetition_penalty", "top_k", "long_input"];

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// JSON's strings and numbers are Python's too.
function python(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (value === FILE) return "base64.b64encode(data).decode()";
  if (Array.isArray(value)) return `[${value.map(python).join(", ")}]`;
  if (typeof value !== "object" || JSON.isRawJSON?.(value)) return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, it]) => `${python(key)}: ${python(it)}`).join(", ")}}`;
}

function call(name, keywords) {
  const given = Object.entries(keywords).filter(([, code]) => code);
  return `${name}(\n${given.map(([key, code]) => `    ${key}=${code},\n`).join("")})`;
}

const program = (imports, lines) =>
  [...imports.filter(Boolean).map((it) => `import ${it}`), "", ...lines.filter(Boolean)].join("\n");

const reading = ({ file }) => file && `data = open(${python(file.name)}, "rb").read()`;

function curl(request) {
  const [before, after] = piecesOf(request);
  const lines = [`curl ${shell(`${BASE}/${pathOf(request.server)}`)}`, `-H ${shell(`Content-Type: ${mediaTypeOf(request)}`)}`];
  if (request.server.needs_key) lines.push('-H "Authorization: Bearer $API_KEY"');
  const command = (data) => [...lines, data].join(" \\\n  ");
  if (!request.file) return command(`--data-raw ${shell(before)}`);
  const file = shell(request.file.name);
  if (isBareFile(request)) return command(`--data-binary @- < ${file}`);
  const encoded = `base64 < ${file} | tr -d '\\n'`;
  return `{ printf %s ${shell(before)}; ${encoded}; printf %s ${shell(after)}; } |\n${command("--data-binary @-")}`;
}

function boto3(request) {
  const { server, body, text, file } = request;
  const isBare = isBareFile(request);
  const json = text === undefined ? `json.dumps(${python(body)})` : `${python(text)}.encode()`;
  return program([file && !isBare && "base64", body && !isBare && "json", server.needs_key && "os", "boto3", "botocore.config"], [
    "# For an endpoint on SageMaker, give the client no other argument, and set EndpointName.",
    call('client = boto3.client', {
      service_name: '"sagemaker-runtime"',
      endpoint_url: python(BASE),
      region_name: '"us-east-1"',
      config: "botocore.config.Config(signature_version=botocore.UNSIGNED)",
    }),
    server.needs_key && `key = {"Authorization": "Bearer " + ${KEY}}`,
    server.needs_key && 'client.meta.events.register("before-send", lambda request, **_: request.headers.update(key))',
    reading(request),
    call("response = client.invoke_endpoint", {
      EndpointName: '"any"',
      TargetModel: server.layout === "loadable" && python(server.model.name),
      CustomAttributes: server.layout === "listed" && python(`model=${server.model.name}`),
      ContentType: python(mediaTypeOf(request)),
      Body: isBare ? "data" : json,
    }),
    'print(response["Body"].read().decode())',
  ]);
}

// OpenAI's own method for the request, and what to print. Its routes skip hooks and a task's prefix,
// and lack some parameters, so not every request has one.
function openaiMethod({ server, body }) {
  if (!body || !isNative(server) || server.layout === "loadable") return null;
  const { adapter_id: adapter, do_sample: _, ...parameters } = body.parameters ?? {};
  const names = Object.keys(parameters);
  const model = python(adapter ?? server.model.name);
  if (server.model.task === "sentence-embeddings" && names.every((it) => it === "dimensions")) {
    const dimensions = parameters.dimensions && python(parameters.dimensions);
    // The task cuts a long text, which this route would refuse.
    const keywords = { model, input: python(body.inputs), dimensions, extra_body: '{"truncate": True}' };
    return [call("answer = client.embeddings.create", keywords), "[it.embedding for it in answer.data]"];
  }
  const isKnown = (name) => Object.hasOwn(OPENAI_NAMES, name) || OPENAI_EXTRAS.includes(name);
  // Those routes have TGI's defaults, but sample wherever the endpoint would only with `do_sample`.
  if (server.model.task !== "text-generation" || server.model.dialect !== "tgi" || !names.every(isKnown)) return null;
  const given = { ...server.model.presets, ...body.parameters };
  if (!given.do_sample && ["temperature", "top_p", "top_k", "min_p", "typical_p"].some((it) => it in given)) return null;
  const isChat = Array.isArray(body.inputs);
  const keywords = { model, [isChat ? "messages" : "prompt"]: python(body.inputs) };
  for (const name in OPENAI_NAMES) keywords[OPENAI_NAMES[name]] = name in parameters && python(parameters[name]);
  // OpenAI's routes sample unless they are told not to.
  if (!given.do_sample) keywords.temperature = "0";
  const extras = Object.entries(parameters).filter(([name]) => OPENAI_EXTRAS.includes(name));
  keywords.extra_body = extras.length > 0 && python(Object.fromEntries(extras));
  if (isChat) return [call("answer = client.chat.completions.create", keywords), "answer.choices[0].message.content"];
  return [call("answer = client.completions.create", keywords), "answer.choices[0].text"];
}

function openai(request) {
  const { server, body, text, file } = request;
  const client = (url) => `client = openai.OpenAI(base_url=${python(url)}, api_key=${server.needs_key ? KEY : '"none"'})`;
  const method = openaiMethod(request);
  if (method) return program([server.needs_key && "os", "openai"], [client(`${BASE}/v1`), method[0], `print(${method[1]})`]);
  return program([file && "base64", !body && "json", server.needs_key && "os", "openai"], [
    "# OpenAI's own routes would not give this answer, so the client posts to the endpoint's.",
    client(BASE),
    reading(request),
    call("answer = client.post", {
      path: python(`/${pathOf(server)}`),
      body: body ? python(body) : `json.loads(${python(text)})`,
      cast_to: "str",
    }),
    "print(answer)",
  ]);
}

export const CLIENTS = { curl, boto3, openai };
