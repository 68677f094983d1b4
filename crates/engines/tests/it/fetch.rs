use warmlane_engines::{FetchError, fetch};

use crate::support::{ok, serve};

fn redirect(to: &str) -> String {
    format!("307 Temporary Redirect\r\nlocation: {to}\r\ncontent-length: 0\r\n\r\n")
}

#[tokio::test]
async fn redirects_are_followed_and_the_token_stays_with_the_first_server() {
    let (store, store_heads) = serve(vec![("/blob", ok("content"))]).await;
    let (hub, hub_heads) = serve(vec![
        ("/a/file", redirect("moved")),
        ("/a/moved", redirect(&format!("{store}/blob"))),
        ("/loop", redirect("/loop")),
    ])
    .await;
    let get = async |path, limit| fetch(&format!("{hub}{path}"), Some("token"), limit).await;

    assert_eq!(get("/a/file", 100).await.unwrap().unwrap(), "content");
    assert!(hub_heads.lock().iter().all(|head| head.contains("Bearer token")));
    assert!(!store_heads.lock()[0].contains("token"));
    assert_eq!(
        get("/a/file", 3).await.unwrap_err().to_string(),
        "the reply is larger than 3 bytes"
    );
    assert!(matches!(get("/loop", 100).await, Err(FetchError::Redirects)));
    assert!(matches!(get("/absent", 100).await, Ok(None)));
}
