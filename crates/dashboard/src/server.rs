//! Connections, and the steps of a request: the checks of its host and origin, authentication,
//! and then a page or the tap.

use std::{convert::Infallible, io, net::IpAddr, sync::Arc, time::Duration};

use borough_api::{channel::Transport, handshake_limiter::HandshakeLimiter, listen};
use http::{HeaderMap, HeaderValue, Request, StatusCode, header, request::Parts};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use crate::{
    guard::Site,
    https::Https,
    local::{LINK_PAGE, Local},
    page::Page,
    page_queue::{PageQueue, Requester},
    pages::{self, fleet},
    problem::Problem,
    query::Query,
    reply::{self, Reply},
    rounds::PLANE_FOLDER,
    shared::Shared,
    tap::{self, Slots},
    view::shell::{self, Content, Frame},
    visitor::Visitor,
};

const MAX_CONNECTIONS: usize = 256;
/// A token of 12 KiB, twice, and a login proxy's cookies.
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// This limit also closes a connection that is idle.
const HEAD_TIME_LIMIT: Duration = Duration::from_secs(30);

pub struct Server {
    site: Site,
    authenticator: Authenticator,
    pages: PageQueue,
    taps: Slots,
}

pub enum Authenticator {
    Local(Box<Local>),
    Shared(Box<Shared>),
}

/// What a path names.
#[derive(Clone, Copy)]
struct PagePath<'a> {
    /// The folder of one of the fleet's planes, if the path has one.
    folder: Option<&'a str>,
    name: &'a str,
}

impl Server {
    pub fn new(site: Site, authenticator: Authenticator) -> Arc<Self> {
        let pages = PageQueue::default();
        let taps = Slots::default();
        Arc::new(Self { site, authenticator, pages, taps })
    }

    /// With no `https` it speaks plain HTTP, which is only for a listener on loopback.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, https: Option<Arc<Https>>) -> ! {
        let mut limiter = HandshakeLimiter::new(MAX_CONNECTIONS, 0);
        loop {
            let (stream, client) = listen::accept(&listener).await;
            let mut permit = limiter.acquire(client.ip()).await;
            let server = self.clone();
            let https = https.clone();
            let address = client.ip();
            let connection = async move {
                match https {
                    Some(https) => {
                        server.serve_connection(https.accept(stream).await?, address).await
                    }
                    None => server.serve_connection(stream, address).await,
                }
            };
            tokio::spawn(async move { permit.run(connection).await });
        }
    }

    async fn serve_connection(
        self: Arc<Self>,
        stream: impl Transport,
        address: IpAddr,
    ) -> io::Result<()> {
        let service = service_fn(move |request| {
            let server = self.clone();
            async move { Ok::<_, Infallible>(server.answer(request, address).await) }
        });
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIME_LIMIT)
            .max_header_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    }

    async fn answer<B>(&self, request: Request<B>, address: IpAddr) -> Reply {
        if let Err((status, why)) = self.site.check(&request) {
            let mut reply = reply::text(status, why);
            reply.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET"));
            return reply;
        }
        let (Parts { uri, headers, .. }, _) = request.into_parts();
        let Some(target) = self.authenticator.page_path(uri.path()) else {
            return reply::text(
                StatusCode::NOT_FOUND,
                "There is no such page. Open the dashboard by its link.",
            );
        };
        let query = uri.query().unwrap_or_default();
        let refuse = |problem: Problem| reply::html(problem.status, shell::bare(&problem));
        match (target.name, &self.authenticator, reply::asset(target.name)) {
            (.., Some(asset)) => asset,
            (LINK_PAGE, Authenticator::Local(local), _) if target.folder.is_none() => {
                local.redeem(query, &headers).unwrap_or_else(refuse)
            }
            (tap::STREAM, ..) => {
                let opening = async {
                    let visitor = self.authenticator.admit(&headers, target.folder).await?;
                    tap::open(visitor, Query::parse(query)?, &self.taps).await
                };
                opening.await.unwrap_or_else(|problem| tap::refusal(&problem))
            }
            _ => self.page(target, query, &headers, address).await.unwrap_or_else(refuse),
        }
    }

    async fn page(
        &self,
        target: PagePath<'_>,
        query: &str,
        headers: &HeaderMap,
        address: IpAddr,
    ) -> Result<Reply, Problem> {
        let page = Page::named(target.name);
        if let (Authenticator::Local(local), None) = (&self.authenticator, target.folder)
            && (page == Some(Page::Fleet)
                || (target.name.is_empty() && local.own_plane().is_none()))
        {
            let rounds = local.admit_to_fleet(headers)?;
            let query = &Query::parse(query)?;
            let page = Page::Fleet;
            let plane = local.own_plane();
            let frame = Frame { page, plane, context: None, has_fleet: true, query };
            let requester = Requester { visitor: Vec::new(), address };
            return Ok(self.show(frame, requester, fleet::render(rounds, query.window)).await);
        }
        let Visitor { client, context, key } =
            self.authenticator.admit(headers, target.folder).await?;
        let page = match page {
            Some(Page::Fleet) if target.folder.is_none() => return Err(Problem::no_fleet()),
            Some(Page::Fleet) | None => return Err(Problem::no_page()),
            Some(page) => page,
        };
        let query = &Query::parse(query)?;
        let has_fleet = self.authenticator.has_fleet();
        let plane = Some(client.plane());
        let context = context.as_deref();
        let frame = Frame { page, plane, context, has_fleet, query };
        let requester = Requester { visitor: key, address };
        Ok(self.show(frame, requester, pages::render(page, &client, query)).await)
    }

    async fn show(
        &self,
        frame: Frame<'_>,
        requester: Requester,
        render: impl Future<Output = Result<Content, Problem>>,
    ) -> Reply {
        let (status, content) = match self.pages.run(requester, render).await {
            Ok(content) => (StatusCode::OK, content),
            Err(problem) => (problem.status, problem.into()),
        };
        reply::html(status, frame.around(content))
    }
}

impl Authenticator {
    /// Pages lie side by side and link by relative addresses, so they work under any folder.
    fn page_path<'a>(&self, path: &'a str) -> Option<PagePath<'a>> {
        let name = match self {
            Self::Local(local) => local.page_of(path),
            Self::Shared(_) => path.strip_prefix('/'),
        }?;
        let Some((folder, name)) = name.split_once('/') else {
            return Some(PagePath { folder: None, name });
        };
        let is_a_planes =
            self.has_fleet() && folder.starts_with(PLANE_FOLDER) && !name.contains('/');
        is_a_planes.then_some(PagePath { folder: Some(folder), name })
    }

    /// A shared dashboard has no logins of its own to ask a fleet with.
    fn has_fleet(&self) -> bool {
        matches!(self, Self::Local(local) if local.has_fleet())
    }

    async fn admit(&self, headers: &HeaderMap, folder: Option<&str>) -> Result<Visitor, Problem> {
        match self {
            Self::Local(local) => local.admit(headers, folder).await,
            Self::Shared(shared) => shared.admit(headers),
        }
    }
}
