import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.net.URI;
import java.util.concurrent.Executors;

/** Answers /NEXT/REST with its own name, and what the Service NEXT answers to /REST. */
public class Hop {
    public static void main(String[] arguments) throws Exception {
        HttpServer server = HttpServer.create(new InetSocketAddress(8080), 0);
        server.setExecutor(Executors.newCachedThreadPool());
        server.createContext("/", exchange -> {
            String[] path = (exchange.getRequestURI().getPath() + "/").split("/", 3);
            String body = "java";
            if (!path[1].isEmpty()) {
                URI next = URI.create("http://" + path[1] + ":8080/" + path[2].replaceAll("/$", ""));
                body += " " + new String(next.toURL().openStream().readAllBytes());
            }
            exchange.sendResponseHeaders(200, body.length());
            exchange.getResponseBody().write(body.getBytes());
            exchange.close();
        });
        server.start();
    }
}
