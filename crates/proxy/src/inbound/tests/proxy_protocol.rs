//! Callers in plaintext, at a port that asks for the PROXY protocol.

use ppp::v2::{Addresses, IPv4};
use tokio::net::TcpStream;

use super::*;

/// That of a header with IPv4 addresses and no TLV.
const HEADER_BYTES: usize = 28;

/// The pod, and the listener of its app, which the test plays.
async fn start(is_https: bool, policies: Vec<CompiledPolicy>) -> (Pod, TcpListener) {
    let app = TcpListener::bind(SocketAddr::from((POD, 0))).await.unwrap();
    let app_address = app.local_addr().unwrap();
    let probe = declared(app_address.port(), is_https, "/up?deep=1");
    let pod = Pod::start_with(is_https, policies, |_| vec![probe]).await;
    let mut view = View::default();
    view.pod.proxy_protocol_ports = vec![app_address.port().into()];
    pod.inbound.view.store(Some(Arc::new(view)));

    let listener = TcpListener::bind(SocketAddr::from((POD, 0))).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(plaintext::serve(listener, pod.inbound.clone(), move |_| Some(app_address)));
    (Pod { address, ..pod }, app)
}

async fn dial(pod: &Pod, from: [u8; 4]) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((from, 0).into())?;
    socket.connect(pod.address).await
}

/// The app's end of the next connection, and the addresses in its header, which must name nobody.
async fn accept(app: &TcpListener) -> (TcpStream, IPv4) {
    let accepting = async {
        let mut server = app.accept().await.unwrap().0;
        let mut bytes = [0; HEADER_BYTES];
        server.read_exact(&mut bytes).await.unwrap();
        let header = ppp::v2::Header::try_from(&bytes[..]).unwrap();
        let Addresses::IPv4(addresses) = header.addresses else { panic!("{header}") };
        (server, addresses)
    };
    timeout(Duration::from_secs(60), accepting).await.unwrap()
}

#[tokio::test]
async fn a_caller_in_plaintext_gets_a_header_with_its_address_and_no_identity() {
    let (pod, app) = start(false, Vec::new()).await;
    for from in [NEIGHBOUR, POD] {
        let client = dial(&pod, from).await.unwrap();
        let ports = [client.local_addr().unwrap().port(), app.local_addr().unwrap().port()];
        assert_eq!(accept(&app).await.1, IPv4::new(from, POD, ports[0], ports[1]));
    }
}

#[tokio::test]
async fn a_header_that_is_sent_in_plaintext_comes_after_the_proxys() {
    let (pod, app) = start(false, Vec::new()).await;
    let claimed = "spiffe://a.borough/ns/shop/sa/admin".parse().unwrap();
    let forged = crate::inbound::proxy_protocol::header(pod.address, pod.address, Some(&claimed));
    let forged = forged.unwrap();
    let mut client = dial(&pod, NEIGHBOUR).await.unwrap();
    client.write_all(&forged).await.unwrap();

    let (mut server, addresses) = accept(&app).await;
    assert_eq!(addresses.source_address.octets(), NEIGHBOUR);
    let mut rest = vec![0; forged.len()];
    timeout(Duration::from_secs(60), server.read_exact(&mut rest)).await.unwrap().unwrap();
    assert_eq!(rest, forged);
}

#[tokio::test]
async fn a_probe_has_a_header_before_its_request_or_its_tls() {
    for is_https in [false, true] {
        for policies in [Vec::new(), nobody()] {
            let (pod, app) = start(is_https, policies).await;
            let serve = async {
                let (server, addresses) = accept(&app).await;
                assert_eq!(addresses.source_address.octets(), NODE);
                // The proxy may close first, once it has the response's head.
                if is_https {
                    let acceptor = TlsAcceptor::from(Arc::new(probes::server_config().unwrap()));
                    let _ = answer(acceptor.accept(server).await.unwrap(), &pod.heard).await;
                } else {
                    let _ = answer(server, &pod.heard).await;
                }
            };
            assert_eq!(tokio::join!(pod.status(NODE, PROBE), serve).0, "200");
            assert!(pod.heard.lock()[0].starts_with("GET /up?deep=1 "));
        }
    }
}

#[tokio::test]
async fn no_stranger_reaches_the_app_before_the_proxy_knows_which_ports_ask() {
    let (pod, app) = start(false, Vec::new()).await;
    pod.inbound.view.store(None);
    let calling = async { dial(&pod, NEIGHBOUR).await?.read_u8().await };
    tokio::select! {
        ended = calling => assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::ConnectionReset),
        _ = app.accept() => panic!("the app was dialled"),
    }
}
