//! Connections, and the way of a request: the guard, the door, and then a page or the tap.

use std::{convert::Infallible, sync::Arc, time::Duration};

use borough_api::{listen, lobby::Lobby};
use http::{HeaderMap, HeaderValue, Request, StatusCode, header, request::Parts};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};

use crate::{
    Visitor,
    guard::Site,
    local::{LINK_PAGE, Local},
    pages::Page,
    problem::Problem,
    query::Query,
    reply::{self, Reply},
    shared::Shared,
    tap::{self, Slots},
    view::shell::{self, Frame},
};

const MAX_CONNECTIONS: usize = 256;
/// A token of 12 KiB, twice, and a login proxy's cookies.
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// It also closes a connection that is idle.
const HEAD_TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_PAGES_AT_ONCE: usize = 16;
const QUEUE_TIME_LIMIT: Duration = Duration::from_secs(5);
const PAGE_TIME_LIMIT: Duration = Duration::from_secs(45);

pub struct Server {
    site: Site,
    door: Door,
    pages: Semaphore,
    taps: Slots,
}

pub enum Door {
    Local(Box<Local>),
    Shared(Box<Shared>),
}

impl Server {
    pub fn new(site: Site, door: Door) -> Arc<Self> {
        let (pages, taps) = (Semaphore::new(MAX_PAGES_AT_ONCE), Slots::default());
        Arc::new(Self { site, door, pages, taps })
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> ! {
        let mut lobby = Lobby::new(MAX_CONNECTIONS, 0);
        loop {
            let (stream, client) = listen::accept(&listener).await;
            let (mut seat, server) = (lobby.enter(client.ip()).await, self.clone());
            let service = service_fn(move |request| {
                let server = server.clone();
                async move { Ok::<_, Infallible>(server.answer(request).await) }
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIME_LIMIT)
                .max_header_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { seat.during(connection).await });
        }
    }

    async fn answer<B>(&self, request: Request<B>) -> Reply {
        if let Err((status, why)) = self.site.check(&request) {
            let mut reply = reply::text(status, why);
            reply.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET"));
            return reply;
        }
        let (Parts { uri, headers, .. }, _) = request.into_parts();
        let Some(name) = self.door.page_of(uri.path()) else {
            return reply::text(
                StatusCode::NOT_FOUND,
                "There is no such page. Open the dashboard by its link.",
            );
        };
        let query = uri.query().unwrap_or_default();
        let refuse = |problem: Problem| reply::html(problem.status, shell::bare(&problem));
        match (name, &self.door, reply::asset(name)) {
            (.., Some(asset)) => asset,
            (LINK_PAGE, Door::Local(local), _) => {
                local.redeem(query, &headers).unwrap_or_else(refuse)
            }
            (tap::STREAM, ..) => {
                let opening = async {
                    tap::open(self.door.admit(&headers)?, Query::parse(query)?, &self.taps).await
                };
                opening.await.unwrap_or_else(|problem| tap::refusal(&problem))
            }
            _ => self.page(name, query, &headers).await.unwrap_or_else(refuse),
        }
    }

    async fn page(&self, name: &str, query: &str, headers: &HeaderMap) -> Result<Reply, Problem> {
        let Visitor { client, .. } = self.door.admit(headers)?;
        let page = Page::named(name).ok_or_else(|| {
            Problem::new(StatusCode::NOT_FOUND, "There is no such page", "Start from the overview.")
        })?;
        let query = Query::parse(query)?;
        let content = within_limits(&self.pages, page.render(&client, &query)).await;
        let (status, content) = match content {
            Ok(content) => (StatusCode::OK, content),
            Err(problem) => (problem.status, problem.into()),
        };
        let frame = Frame { page, plane: client.plane(), query: &query };
        Ok(reply::html(status, frame.around(content)))
    }
}

async fn within_limits<T>(
    turns: &Semaphore,
    render: impl Future<Output = Result<T, Problem>>,
) -> Result<T, Problem> {
    let Ok(Ok(_turn)) = timeout(QUEUE_TIME_LIMIT, turns.acquire()).await else {
        let advice = "Too many pages are being made at once. This one tries again by itself.";
        return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "The dashboard is busy", advice));
    };
    timeout(PAGE_TIME_LIMIT, render).await.unwrap_or_else(|_| {
        let advice = "This page tries again by itself. To see why, run: borough check";
        Err(Problem::new(StatusCode::GATEWAY_TIMEOUT, "The plane did not answer in time", advice))
    })
}

impl Door {
    /// Pages lie side by side and link by relative addresses, so they work under any folder.
    fn page_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        match self {
            Self::Local(local) => local.page_of(path),
            Self::Shared(_) => path.strip_prefix('/'),
        }
        .filter(|page| !page.contains('/'))
    }

    fn admit(&self, headers: &HeaderMap) -> Result<Visitor, Problem> {
        match self {
            Self::Local(local) => local.admit(headers),
            Self::Shared(shared) => shared.admit(headers),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_page_with_no_turn_is_refused_and_a_stuck_one_gives_its_turn_up() {
        let turns = Semaphore::new(1);
        let (stuck, queued) = tokio::join!(
            biased;
            within_limits::<()>(&turns, pending()),
            within_limits(&turns, async { Ok(()) }),
        );
        assert_eq!([stuck, queued].map(|it| it.unwrap_err().status.as_u16()), [504, 503]);
        assert!(within_limits(&turns, async { Ok(()) }).await.is_ok());
    }
}
