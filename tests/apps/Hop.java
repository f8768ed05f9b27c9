import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.net.URI;
import java.util.concurrent.Executors;

/** Answers /NEXT/REST?QUERY with its own name, and what NEXT answers to /REST?QUERY. */
public class Hop {
    public static void main(String[] arguments) throws Exception {
        HttpServer server = HttpServer.create(new InetSocketAddress(8080), 0);
        server.setExecutor(Executors.newCachedThreadPool());
        server.createContext("/", exchange -> {
            String[] path = (exchange.getRequestURI().getPath() + "/").split("/", 3);
            String body = "java";
            if (!path[1].isEmpty()) {
                String query = exchange.getRequestURI().getRawQuery();
                String rest = path[2].replaceAll("/$", "") + (query == null ? "" : "?" + query);
                URI next = URI.create("http://" + path[1] + ":8080/" + rest);
                body += " " + new String(next.toURL().openStream().readAllBytes());
            }
            exchange.sendResponseHeaders(200, body.length());
            exchange.getResponseBody().write(body.getBytes());
            exchange.close();
        });
        server.start();
    }
}
