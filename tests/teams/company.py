"""One fleet with a platform and two teams. Each team has a folder, and of the fleet only Redis's URL."""

import copy
import textwrap

from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway

PLATFORM = """
upstreams:
  directory: {base_url: "http://${API}"}
  mail: {base_url: "http://${API}", share: ["*"], auth: {type: bearer, per_user: true}}
tools:
  - {name: mail.read, description: Read the user's mail., method: GET, upstream: mail, endpoint: /mail}
  - {name: staff.find, description: Find a colleague., method: GET, upstream: directory, endpoint: /staff,
     share: ["*"]}
  - {name: staff.salary, description: Read a salary., method: GET, upstream: directory, endpoint: /salary}
agents:
  bot: {scopes: ["staff.*", "invoices.*"], acts_for: ["*"], sends_events: ["*"], follows_events: ["*"]}
people:
  root: {admin: true}
"""

BILLING = """
team: billing
upstreams:
  books: {base_url: "http://${API}", share: [support], auth: {type: bearer, credential_env: BOOKS_TOKEN}}
tools:
  - {name: invoices.get, description: Read an invoice., method: GET, upstream: books, endpoint: /invoice,
     cost: 2}
  - {name: invoices.margin, description: Read the margin of an invoice., method: GET, upstream: books,
     endpoint: /margin, share: []}
  - {name: invoices.list, description: List invoices., method: GET, upstream: books, endpoint: /list,
     allowed_roles: [finance]}
  - {name: invoices.refund, description: Refund., method: POST, upstream: books, endpoint: /refund,
     approvers: [finance]}
  - {name: invoices.resend, description: Send again., method: POST, upstream: books, endpoint: /resend,
     auto_approve_from: [support]}
  - {name: invoices.erase, description: Erase., method: POST, level: L3, upstream: books, endpoint: /erase}
roles:
  finance: ["invoices.*"]
agents:
  clerk: {scopes: ["*"], acts_for: ["*"], auto_approve: ["*"], sends_events: ["*"], follows_events: ["*"],
          reads_memory: [notes], shares_memory: [notes]}
  advisor: {model: "openai:scripted", base_url: "${MODEL}", share: [support], scopes: ["invoices.*"],
            acts_for: ["*"], auto_approve: ["*"]}
people:
  bea: {admin: true}
  fin: {roles: [finance]}
  intern: {scopes: [nothing]}
triggers:
  on-order: {event: order.*, agent: clerk, tool: invoices.margin}
"""
BILLING_CODE = '''
from reach_workers import Context, tool

@tool(name="invoices.summary", level="L1", share=["support"],
      calls=["invoices.margin", "memory.search", "mail.read"])
async def summary(ctx: Context, tool: str, arguments: dict) -> str:
    """Sum up an invoice."""
    result = await ctx.call(tool, arguments)
    return result.error.type if result.error else result.status
'''

# It grants itself all that a registry can, and repeats the names of billing's role, trigger and collection.
SUPPORT = """
team: support
tools:
  - {name: tickets.get, description: Read a ticket., method: GET, endpoint: "http://${API}/ticket"}
roles:
  finance: ["*"]
people:
  sam: {admin: true, roles: [finance]}
  intern: {roles: [finance]}
triggers:
  on-order: {event: order.*, agent: helper, tool: tickets.get}
agents:
  helper: {roles: [finance], acts_for: ["*"], auto_approve: ["*"], dangerous_tools: ["*"],
           sends_events: ["*"], follows_events: ["*"], reads_memory: [notes], shares_memory: [notes]}
"""
SUPPORT_CODE = '''
from reach_workers import Context, tool

@tool(name="tickets.relay", level="L2", approvers=["finance"], calls=["*"])
async def relay(ctx: Context, tool: str) -> str:
    """Call another tool."""
    result = await ctx.call(tool)
    return result.error.type if result.error else result.status
'''


class Company(Fleet):
    def __init__(self, root, api, model):
        env = {"API": api.address, "MODEL": model.url, "REACH_EMBEDDINGS": "off"}
        super().__init__(root / "platform", {"registry.yaml": PLATFORM}, env)
        self.model = model
        self.ledger("restore", None)  # as a keeper does first; one that ran would take the events
        self.platform = self.worker()

    def team(self, folder, files, **env):
        """The same fleet, as seen from a team's folder."""
        team = copy.copy(self)
        team.root = self.root.parent / folder
        team.env = self.env | {"REACH_REDIS_URL": self.url} | env
        team.write(files)
        return team

    def start(self):
        files = {"registry.yaml": BILLING, "tools.py": BILLING_CODE}
        self.billing = self.team("billing", files, BOOKS_TOKEN="books-token-5d1c9e77")
        self.support = self.team("support", {"registry.yaml": SUPPORT, "tools.py": SUPPORT_CODE})
        self.billing.process, self.support.process = self.billing.worker(), self.support.worker()
        self.gateway = Gateway(self)

    def catalog(self):
        return self.ledger("catalog")

    def problems(self, team):
        return [
            each
            for worker in self.ledger("status").workers
            if worker.team == team
            for each in worker.problems
        ]

    def publish(self, team, text, until):
        team.write({"registry.yaml": textwrap.dedent(text)})
        eventually(until)
