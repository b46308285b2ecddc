// An OpenID provider on loopback, which issues JWTs by the client credentials grant. Each run has a new key.
//
// Usage: server.js PORT SECRET
"use strict";

const { generateKeyPairSync, randomUUID } = require("node:crypto");

const [port, secret] = process.argv.slice(2);
// A token's subject is its client's id.
const clients = {
  app: { audience: "spool", seconds: 3600 },
  brief: { audience: "spool", seconds: 6 },
  guest: { audience: "spool", seconds: 3600 },
  billing: { audience: "billing", seconds: 3600 },
};
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

import("oidc-provider").then(({ default: Provider }) => {
  const provider = new Provider(`http://127.0.0.1:${port}`, {
    jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid: randomUUID() }] },
    clients: Object.keys(clients).map((id) => ({
      client_id: id,
      client_secret: secret,
      grant_types: ["client_credentials"],
      redirect_uris: [],
      response_types: [],
    })),
    ttl: { ClientCredentials: (_context, _token, client) => clients[client.clientId].seconds },
    features: {
      clientCredentials: { enabled: true },
      devInteractions: { enabled: false },
      resourceIndicators: {
        defaultResource: () => "urn:example:broker",
        getResourceServerInfo: (_context, _resource, client) => ({
          audience: clients[client.clientId].audience,
          scope: "records",
          accessTokenFormat: "jwt",
        }),
      },
    },
  });
  provider.listen(Number(port), "127.0.0.1", () => console.log("ready"));
});
