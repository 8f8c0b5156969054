//! A device plugin with one `example.com/scanner`, for a test's pod. It exits when the kubelet restarts.

use std::path::Path;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};

const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";
const SOCKET: &str = "scanner.sock";

/// A registration, and with its first two fields a device.
#[derive(Message)]
struct Texts {
    #[prost(string, tag = "1")]
    first: String,
    #[prost(string, tag = "2")]
    second: String,
    #[prost(string, tag = "3")]
    third: String,
}

/// The devices, or what each container gets.
#[derive(Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Texts>,
}

fn texts(first: &str, second: &str, third: &str) -> Texts {
    Texts { first: first.into(), second: second.into(), third: third.into() }
}

fn framed(message: &impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len() as u32);
    frame.extend(message.encode_to_vec());
    frame.into()
}

async fn serve(socket: UnixStream) -> anyhow::Result<()> {
    let mut connection = h2::server::handshake(socket).await?;
    // A stream that is dropped is reset.
    let mut streams = Vec::new();
    while let Some((request, mut respond)) = connection.accept().await.transpose()? {
        let head = http::Response::builder().header("content-type", "application/grpc").body(())?;
        let mut body = respond.send_response(head, false)?;
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        let items = match method {
            "ListAndWatch" => vec![texts("scanner-0", "Healthy", "")],
            "Allocate" => vec![Texts::default()],
            _ => Vec::new(),
        };
        body.send_data(framed(&List { items }), false)?;
        if method != "ListAndWatch" {
            body.send_trailers([("grpc-status".parse()?, 0.into())].into_iter().collect())?;
        }
        streams.push((request, body));
    }
    Ok(())
}

async fn register() -> anyhow::Result<()> {
    let socket = UnixStream::connect(Path::new(DIRECTORY).join("kubelet.sock")).await?;
    let (mut client, connection) = h2::client::handshake(socket).await?;
    tokio::spawn(connection);
    let head = http::Request::post("http://localhost/v1beta1.Registration/Register");
    let (response, mut body) = client.send_request(head.header("content-type", "application/grpc").body(())?, false)?;
    body.send_data(framed(&texts("v1beta1", SOCKET, "example.com/scanner")), true)?;
    Ok(response.await.map(drop)?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let path = Path::new(DIRECTORY).join(SOCKET);
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve(socket));
        }
    });
    register().await?;
    // A kubelet removes all plugins' sockets when it starts.
    while path.exists() {
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    Ok(())
}
