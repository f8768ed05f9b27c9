// Answers /NEXT/REST with its own name, and what the Service NEXT answers to /REST.
const http = require("node:http");

http
  .createServer((request, response) => {
    const [, service, ...rest] = request.url.split("/");
    response.write("node");
    if (!service) return response.end();
    response.write(" ");
    http.get(`http://${service}:8080/${rest.join("/")}`, (next) => next.pipe(response));
  })
  .listen(8080);
