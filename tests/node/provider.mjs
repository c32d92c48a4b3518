// npm's oidc-provider, with refresh tokens that rotate. It prints its URL. Tests steer it through /control.
import { createServer } from "node:http";
import Provider, { errors } from "oidc-provider";

const EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange";
const server = createServer();
await new Promise(resolve => server.listen(0, "127.0.0.1", resolve));
const issuer = `http://127.0.0.1:${server.address().port}`;
// `hold` keeps the next refresh from its answer: "request" before it is read, "answer" after it has succeeded.
// With "a moment", it is only slow.
const state = { lifetime: 3600, hold: "", heldPort: 0, log: [], asked: {}, issued: [] };

// A native client may be sent back to any port of the loopback address.
const client = (id, path, grants) => ({
  client_id: id,
  client_secret: `secret-of-${id}-4f9a`,
  application_type: "native",
  redirect_uris: [`http://127.0.0.1${path}`],
  grant_types: ["authorization_code", ...grants],
});

const provider = new Provider(issuer, {
  clients: [
    client("console", "/sign-in/callback", []),
    client("reach", "/connect/idp/callback", ["refresh_token", EXCHANGE, "client_credentials"]),
    client("bot", "/agent", []),
  ],
  claims: { openid: ["sub"], profile: ["name"], email: ["email"] },
  pkce: { required: () => true },
  rotateRefreshToken: true,
  clockTolerance: 0,
  ttl: { AccessToken: () => state.lifetime },
  features: {
    revocation: { enabled: true },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: () => ({ scope: "tools", audience: "reach", accessTokenFormat: "jwt" }),
    },
  },
});

// The library has no token exchange of its own. This one takes only tokens that it has issued.
provider.registerGrantType(
  EXCHANGE,
  async ctx => {
    const { subject_token: token, audience } = ctx.oidc.params;
    if (!state.issued.includes(token) || audience !== "payroll") throw new errors.InvalidGrant();
    const accountId = JSON.parse(Buffer.from(token.split(".")[1], "base64url")).sub;
    const grant = new provider.Grant({ accountId, clientId: "reach" });
    grant.addOIDCScope("openid");
    const facts = { accountId, client: ctx.oidc.client, grantId: await grant.save(), scope: "openid" };
    ctx.body = { access_token: await new provider.AccessToken(facts).save(), token_type: "Bearer", expires_in: 600 };
  },
  ["subject_token", "subject_token_type", "audience"],
);

provider.use(async (ctx, next) => {
  if (ctx.path === "/control") {
    ctx.body = Object.assign(state, JSON.parse(ctx.query.set ?? "{}"));
    return;
  }
  const hold = ctx.path === "/token" ? state.hold : "";
  const forEver = () => new Promise(() => (state.heldPort = ctx.req.socket.remotePort));
  if (hold) state.hold = "";
  if (hold === "request") await forEver();
  if (hold === "a moment") await new Promise(resolve => setTimeout(resolve, 1500));
  await next();
  if (ctx.path === "/token") {
    state.log.push([ctx.oidc.params?.grant_type, ctx.status]);
    state.asked = { audience: ctx.oidc.body?.audience, resource: ctx.oidc.body?.resource };
    state.issued.push(...[ctx.body.access_token, ctx.body.refresh_token].filter(Boolean));
  }
  if (hold === "answer") await forEver();
});

server.on("request", provider.callback());
console.log(issuer);
