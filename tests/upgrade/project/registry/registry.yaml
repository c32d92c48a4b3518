# One tool of each kind, written as the release's manual shows them.
upstreams:
  shop:
    base_url: ${SHOP_URL}
    auth: {type: bearer, credential_env: SHOP_TOKEN}
    rate_limit: 600/m
  pets:
    openapi: specs/pets.json
    base_url: ${SHOP_URL}
  warehouse:
    sql: {credential_env: WAREHOUSE_URL, tables: [stock]}
  notes:
    files: notes

tools:
  - name: orders.get
    description: Look up an order.
    upstream: shop
    method: GET
    endpoint: /orders
    input_schema: {tag: string}
  - name: orders.refund
    description: Refund an order.
    upstream: shop
    method: POST
    endpoint: /refunds
    input_schema:
      tag: {type: string, required: true}
      amount: {type: number, default: 50}
      requested_by: string
    bind: {requested_by: user_id}
    sensitive: [amount]
  - name: messages.send
    description: Send a message.
    upstream: shop
    method: POST
    endpoint: /messages
    input_schema: {tag: string, sleep: {type: number, required: false}}
    concurrency: 4
  - name: reports.make
    description: Make one of the day's three reports.
    upstream: shop
    method: GET
    endpoint: /reports
    rate_limit: 3/h
  - name: stock.set
    description: Set an item's stock.
    upstream: warehouse
    statement: UPDATE stock SET count = :count WHERE item = :item
    input_schema: {item: {type: string, required: true}, count: {type: integer, required: true}}

agents:
  bot:
    scopes: ["*"]
    acts_for: ["*"]
    auto_approve: [messages.send]
    reads_memory: [documents]
  assistant:
    description: Helps customers.
    model: openai:scripted
    base_url: ${MODEL_URL}
    scopes: ["orders.*", "messages.*"]
    acts_for: ["*"]
    auto_approve: [messages.send]

people:
  dana: {scopes: ["*"]}
  root: {admin: true}
