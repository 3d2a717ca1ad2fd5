//! A web server on loopback, whose answers a test can spoil.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query, as they were sent.
    pub target: String,
    pub range: Option<Range<usize>>,
    if_match: Option<String>,
}

pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// After so many bytes, the connection is closed.
    pub cut: Option<usize>,
    /// Or it is left open instead.
    pub stalls: bool,
}

impl Answer {
    pub fn of(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: BTreeMap::new(), body: body.into(), cut: None, stalls: false }
    }
}

type Spoiler = Arc<dyn Fn(&Request, &mut Answer) + Send + Sync>;

#[derive(Default)]
struct State {
    /// Each with its version.
    files: BTreeMap<String, (Arc<Vec<u8>>, usize)>,
    requests: Vec<Request>,
    spoiler: Option<Spoiler>,
}

#[derive(Clone)]
pub struct Server {
    port: u16,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn with(files: &[(&str, &[u8])]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        files.iter().for_each(|(path, bytes)| server.put(path, bytes));
        let serving = server.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let server = serving.clone();
                std::thread::spawn(move || server.serve(&connection));
            }
        });
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/{path}", self.port)
    }

    pub fn put(&self, path: &str, bytes: &[u8]) {
        let files = &mut self.state.lock().unwrap().files;
        let version = files.get(path).map_or(0, |(_, version)| version + 1);
        files.insert(path.into(), (Arc::new(bytes.into()), version));
    }

    /// `spoiler` gets each answer before it is sent.
    pub fn spoil(&self, spoiler: impl Fn(&Request, &mut Answer) + Send + Sync + 'static) {
        self.state.lock().unwrap().spoiler = Some(Arc::new(spoiler));
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    fn serve(&self, mut connection: &TcpStream) -> Option<()> {
        connection.set_nodelay(true).ok()?;
        let mut reader = BufReader::new(connection);
        loop {
            let lines = (&mut reader).lines().map_while(Result::ok);
            let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let mut words = lines.first()?.split(' ');
            let header = |name| lines.iter().find_map(|line| line.strip_prefix(name));
            let range = header("range: bytes=").and_then(|range| range.split_once('-'));
            let request = Request {
                method: words.next()?.into(),
                target: words.next()?.into(),
                range: range.map(|(a, b)| a.parse().unwrap()..b.parse::<usize>().unwrap() + 1),
                if_match: header("if-match: ").map(Into::into),
            };
            let mut body = vec![0; header("content-length: ").map_or(0, |it| it.parse().unwrap())];
            reader.read_exact(&mut body).ok()?;

            let mut answer = self.answer(&request, &body);
            let mut state = self.state.lock().unwrap();
            state.requests.push(request.clone());
            let spoiler = state.spoiler.clone();
            drop(state);
            spoiler.inspect(|spoil| spoil(&request, &mut answer));
            let Answer { status, headers, body, cut, stalls } = answer;
            let headers: String = headers.iter().map(|(k, v)| format!("{k}: {v}\r\n")).collect();
            let len = body.len();
            let head = format!("HTTP/1.1 {status} X\r\n{headers}content-length: {len}\r\n\r\n");
            let whole =
                [head.as_bytes(), if request.method == "HEAD" { &[] } else { &body }].concat();
            connection.write_all(&whole[..cut.unwrap_or(usize::MAX).min(whole.len())]).ok()?;
            if stalls {
                reader.read_to_end(&mut Vec::new()).ok()?;
            }
            if cut.is_some() {
                return None;
            }
        }
    }

    fn answer(&self, request: &Request, body: &[u8]) -> Answer {
        let path = request.target[1..].split('?').next().unwrap();
        if request.method == "PUT" {
            self.put(path, body);
            return Answer::of(201, "");
        }
        let Some((bytes, version)) = self.state.lock().unwrap().files.get(path).cloned() else {
            return Answer::of(404, format!("no such file: {}", request.target));
        };
        let tag = format!("\"{:08x}{version}\"", tensorferry::crc32c(path.as_bytes()));
        let mut answer = match request.range.clone() {
            _ if request.if_match.as_ref().is_some_and(|it| *it != tag) => Answer::of(412, ""),
            Some(range) if range.start >= bytes.len() => Answer::of(416, ""),
            Some(Range { start, end }) => {
                let end = end.min(bytes.len());
                let mut answer = Answer::of(206, &bytes[start..end]);
                let range = format!("bytes {start}-{}/{}", end - 1, bytes.len());
                answer.headers.insert("content-range", range);
                answer
            }
            None => Answer::of(200, &bytes[..]),
        };
        answer.headers.insert("etag", tag);
        answer
    }
}
