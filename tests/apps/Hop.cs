// Answers /NEXT/REST?QUERY with its own name, and what NEXT answers to /REST?QUERY.
// Port 8081 takes HTTP/2 with no TLS, as gRPC does, and its requests are passed on in HTTP/2.
using System.Net;
using System.Net.Http;
using Microsoft.AspNetCore.Builder;
using Microsoft.AspNetCore.Hosting;
using Microsoft.AspNetCore.Http;
using Microsoft.AspNetCore.Server.Kestrel.Core;

var builder = WebApplication.CreateEmptyBuilder(new());
builder.WebHost.UseKestrelCore().ConfigureKestrel(kestrel =>
{
    kestrel.ListenAnyIP(8080);
    kestrel.ListenAnyIP(8081, port => port.Protocols = HttpProtocols.Http2);
});

var client = new HttpClient();
var app = builder.Build();
app.Run(async context =>
{
    var request = context.Request;
    var path = (request.Path.Value + "/").Split('/', 3);
    var body = "dotnet";
    if (path[1] != "")
    {
        var url = $"http://{path[1]}:8080/{path[2].TrimEnd('/')}{request.QueryString}";
        using var next = await client.SendAsync(new(HttpMethod.Get, url)
        {
            Version = request.Protocol == "HTTP/2" ? HttpVersion.Version20 : HttpVersion.Version11,
            VersionPolicy = HttpVersionPolicy.RequestVersionExact,
        });
        body += " " + await next.Content.ReadAsStringAsync();
    }
    await context.Response.WriteAsync(body);
});
app.Run();
