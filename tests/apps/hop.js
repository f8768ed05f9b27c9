// Answers /NEXT/REST?QUERY with its own name, and what NEXT answers to /REST?QUERY.
const http = require("node:http");

http
  .createServer((request, response) => {
    const [, service, rest] = request.url.match(/^\/([^/?]*)\/?(.*)/);
    response.write("node");
    if (!service) return response.end();
    response.write(" ");
    const fail = (error) => response.end(`failed: ${error.message}`);
    http
      .get(`http://${service}:8080/${rest}`, (next) => next.on("error", fail).pipe(response))
      .on("error", fail);
  })
  .listen(8080);
