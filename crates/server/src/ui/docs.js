// Starts Swagger UI on the server's OpenAPI document.

// Behind a proxy, the server's routes lie below a prefix that the document does not know.
const base = new URL(".", location.href);

function send(request) {
  if (request.loadSpec) return request;
  const { pathname, search } = new URL(request.url, base);
  request.url = base.href + pathname.slice(1) + search;
  // Shows that this is the server's own page, even through a proxy that renames it.
  request.headers["X-Plimsoll-Page"] = "docs";
  return request;
}

// The viewer shows the request that it recorded as a curl command, which people paste to others.
const record = (original) => (path, method, request) => {
  const { "X-Plimsoll-Page": _, ...headers } = request.headers;
  for (const name in headers) {
    if (name.toLowerCase() === "authorization") headers[name] = "Bearer YOUR_KEY";
  }
  return original(path, method, { ...request, headers });
};

SwaggerUIBundle({
  url: new URL("api-doc/openapi.json", base).href,
  dom_id: "#viewer",
  deepLinking: true,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  // Deep enough for a body's Schema tab to show what each parameter means.
  defaultModelExpandDepth: 5,
  validatorUrl: null,
  requestInterceptor: send,
  plugins: [() => ({ statePlugins: { spec: { wrapActions: { setMutatedRequest: record } } } })],
});
